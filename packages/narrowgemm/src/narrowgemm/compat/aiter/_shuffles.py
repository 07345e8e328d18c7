"""AITER's preshuffles. They give the same bytes on every device."""

import torch
from torch import Tensor
from torch.nn import functional

from narrowgemm_formats import TILINGS

from ..._tensor.dtypes import check_tensor
from ._arguments import FAMILIES, matrix, only

_SCALE_ROWS = 256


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
    only("layout", tuple(layout), (16, 16), (32, 16))
    for name, value in (("use_int4", use_int4), ("is_guinterleave", is_guinterleave), ("gate_up", gate_up)):
        only(name, value, False)
    if pad_k_to < 0:
        raise ValueError(f"pad_k_to is {pad_k_to}; use 0 or a positive multiple of 16")
    with torch.inference_mode(False):  # so that torch counts writes to the result
        data = functional.pad(x.detach().view(torch.uint8), (0, -x.shape[-1] % (pad_k_to or 1)))
        if x.ndim < 2 or data.shape[-2] % layout[0] or data.shape[-1] % layout[1]:
            raise ValueError(f"x has shape {list(data.shape)}; use [..., N, B] in whole tiles of {tuple(layout)}")
        shuffled: Tensor = TILINGS[f"weight_{layout[0]}x{layout[1]}"].shuffle(data).contiguous().view(x.dtype)
    shuffled.is_shuffled = True  # type: ignore[attr-defined]
    return shuffled


def with_spare_rows(scale: Tensor) -> Tensor:
    """AITER's shuffled scales have a multiple of 256 rows."""
    return functional.pad(scale, (0, 0, 0, -len(scale) % _SCALE_ROWS), value=TILINGS["scale_gfx950"].fill)


def shuffle_scale(
    src: Tensor | None, experts_cnt: int | None = None, is_guinterleave: bool = False, gate_up: bool = False
) -> Tensor | None:
    """e8m0 `[R, K / 32]` in the gfx950 order, padded to 256 rows and 8 columns. None and float32 pass through."""
    only("is_guinterleave", is_guinterleave, False)
    only("gate_up", gate_up, False)
    if src is None or matrix("src", src).dtype == torch.float32:
        return src
    check_tensor("src", src, (torch.uint8, torch.float8_e8m0fnu))
    with torch.inference_mode(False):
        return with_spare_rows(TILINGS["scale_gfx950"].shuffle(src.view(torch.uint8))).view(src.dtype)
