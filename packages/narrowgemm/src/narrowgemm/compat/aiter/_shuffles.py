"""AITER's preshuffles. They give the same bytes on every device."""

import torch
from torch import Tensor
from torch.nn import functional

from narrowgemm_formats import TILINGS

from ..._tensor.dtypes import check_tensor
from ._arguments import FAMILIES, matrix, only
from ._orders import SCALE_TILES, TILES, marked, note_shuffled_from

_SCALE_ROWS = 256
_SCALE_TILING = TILINGS["scale_gfx950"]


def shuffle_weight(
    x: Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> Tensor:
    """One-byte `[..., N, B]` in tiles, keeping its shape. `pad_k_to` first pads B with zeros to a multiple of it."""
    check_tensor("x", x, (*FAMILIES, torch.uint8, torch.float4_e2m1fn_x2))
    only("layout", tuple(layout), *TILES)
    for name, value in (("use_int4", use_int4), ("is_guinterleave", is_guinterleave), ("gate_up", gate_up)):
        only(name, value, False)
    if pad_k_to < 0:
        raise ValueError(f"pad_k_to is {pad_k_to}; use 0 or a positive multiple of 16")
    data = functional.pad(x.detach().view(torch.uint8), (0, -x.shape[-1] % (pad_k_to or 1)))
    if x.ndim < 2 or data.shape[-2] % layout[0] or data.shape[-1] % layout[1]:
        raise ValueError(f"x has shape {list(data.shape)}; use [..., N, B] in whole tiles of {tuple(layout)}")
    shuffled: Tensor = TILINGS[f"weight_{layout[0]}x{layout[1]}"].shuffle(data).contiguous().view(x.dtype)
    note_shuffled_from(x)
    shuffled.is_shuffled = True  # type: ignore[attr-defined]
    return marked(shuffled, TILES[layout[0], layout[1]])


def shuffled_scale_shape(rows: int, columns: int) -> tuple[int, ...]:
    """AITER's shuffled scales have a multiple of 256 rows."""
    return _SCALE_TILING.stored_shape((rows + -rows % _SCALE_ROWS, columns))


def shuffle_scale(
    src: Tensor | None, experts_cnt: int | None = None, is_guinterleave: bool = False, gate_up: bool = False
) -> Tensor | None:
    """e8m0 `[R, K / 32]` in the gfx950 order, padded to 256 rows and 8 columns. None and float32 pass through."""
    only("is_guinterleave", is_guinterleave, False)
    only("gate_up", gate_up, False)
    if src is None or matrix("src", src).dtype == torch.float32:
        return src
    check_tensor("src", src, (torch.uint8, torch.float8_e8m0fnu))
    note_shuffled_from(src)
    padded = functional.pad(src.view(torch.uint8), (0, 0, 0, -len(src) % _SCALE_ROWS), value=_SCALE_TILING.fill)
    return marked(_SCALE_TILING.shuffle(padded).view(src.dtype), SCALE_TILES["gfx950"])


def e8m0_shuffle(scale: Tensor | None) -> Tensor | None:
    """`shuffle_scale`, by its name in AITER's `fp4_utils`."""
    return shuffle_scale(scale)
