"""AITER's GEMMs on MXFP4 weights."""

import torch
from torch import Tensor

from narrowgemm import QTensor
from narrowgemm_formats import FORMATS, LAYOUTS

from ..._dispatch.settings import current_settings
from ..._tensor.dtypes import check_tensor
from ._arguments import Dtype, matrix, multiply, no_tuning, only, plain, row_scaled, tensor, tiled_rows, wrapped
from ._orders import SCALE_TILES, TILES, check_order

_FEWEST_SHUFFLED_ROWS = 32  # below this, `gemm_afp4wfp4_preshuffle` takes plain scales for its activations


@torch.compiler.assume_constant_result
def _target(device: torch.device) -> str | None:
    return current_settings().target_for(device).name


def _scale_arch(given: str | None, weight: Tensor) -> str:
    only("scale_arch", given, None, *SCALE_TILES)
    if given is None and _target(weight.device) == "gfx1250":
        raise ValueError(
            "on gfx1250, shuffled scales come in two orders that look alike; pass scale_arch='gfx950' for those of "
            "shuffle_scale and the quantizers here, or scale_arch='gfx1250' for AITER's own gfx1250 order"
        )
    return given or "gfx950"


def _tiled_scale(name: str, scale: Tensor, arch: str, of_weight: bool = False) -> Tensor:
    check_order(name, tensor(name, scale), SCALE_TILES[arch], of_weight=of_weight)
    return scale


def gemm_a4w4(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    bias: Tensor | None = None,
    dtype: Dtype = None,
    alpha: float | None = 1.0,
    beta: float | None = 0.0,
    bpreshuffle: bool | None = True,
    apreshuffle: bool | None = False,
    global_A_scale: Tensor | None = None,
    global_B_scale: Tensor | None = None,
    *,
    scale_arch: str | None = None,
) -> Tensor:
    """MXFP4 by MXFP4. `B` is from `shuffle_weight`, and both scales are from `shuffle_scale`."""
    only("alpha", alpha, 1.0, None)
    only("beta", beta, 0.0, None)
    only("global_A_scale", global_A_scale, None)
    only("global_B_scale", global_B_scale, None)
    check_tensor("A", A, (torch.float4_e2m1fn_x2, torch.uint8))
    arch = _scale_arch(scale_arch, matrix("B", B))
    if apreshuffle:
        check_order("A", A, TILES[16, 16], of_weight=True)
    layout, rows = f"aiter_{arch}", (A if apreshuffle else plain("A", A)).view(torch.uint8).reshape(-1, A.shape[-1])
    a = wrapped("A", rows, _tiled_scale("A_scale", A_scale, arch), "mxfp4", layout + "_scales" * (not apreshuffle))
    scale = _tiled_scale("B_scale", B_scale, arch, of_weight=True)
    if bpreshuffle or bpreshuffle is None:
        w = wrapped("B", B, scale, "mxfp4", layout, (tiled_rows("B", B, rows.shape[1]), a.shape[1]))
    else:
        w = wrapped("B", plain("B", B), scale, "mxfp4", f"{layout}_scales")
    return multiply(a, w, bias, dtype, None).view(*A.shape[:-1], w.shape[0])


def gemm_a8w4_preshuffle(
    A: Tensor,
    B: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    dtype: Dtype = None,
    *,
    activation: str | None = None,
    out: Tensor | None = None,
    scale_arch: str | None = None,
) -> Tensor:
    """MXFP8 by MXFP4, on the operands that Quark gives FlyDSL's A8W4 kernel: shuffled as for `gemm_a4w4`."""
    arch = _scale_arch(scale_arch, matrix("B", B))
    a = wrapped(
        "A", plain("A", matrix("A", A)), _tiled_scale("scale_a", scale_a, arch), "mxfp8", f"aiter_{arch}_scales"
    )
    scale, shape = (
        _tiled_scale("scale_b", scale_b, arch, of_weight=True),
        (tiled_rows("B", B, a.shape[1] // 2), a.shape[1]),
    )
    return multiply(a, wrapped("B", B, scale, "mxfp4", f"aiter_{arch}", shape), bias, dtype, out, activation)


def _by_rows_of_tiles(name: str, data: Tensor, scale: Tensor, layout: str, shape: tuple[int, int]) -> QTensor:
    """Each row of `scale` is a whole row of its tiles. Spare ones may follow."""
    _, stored = LAYOUTS[layout].stored_shapes(FORMATS["mxfp4"], shape)
    tiling = LAYOUTS[layout].scale
    assert stored is not None
    assert tiling is not None
    rows, columns = stored[0] // tiling.tile[0], stored[1] * tiling.tile[0]
    if matrix(f"{name}_scales", scale).shape[0] < rows or scale.shape[1] != columns:
        raise ValueError(
            f"{name}_scales has shape {list(scale.shape)}; use shuffled scales viewed as {[rows, columns]}"
        )
    return wrapped(name, data, scale[:rows], "mxfp4", layout, shape)


def gemm_afp4wfp4_preshuffle(
    x_fp4: Tensor,
    w_preshuf: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: Dtype = None,
    y: Tensor | None = None,
    config: object = None,
    skip_reduce: bool = False,
    *,
    scale_arch: str | None = None,
) -> Tensor:
    """As `gemm_a4w4`, with shuffled scales viewed as `[rows / 32, K]`. Below M = 32, `x_scales` is plain."""
    no_tuning(config, skip_reduce)
    arch = _scale_arch(scale_arch, matrix("w", w_preshuf))
    layout = "aiter_gfx950" if arch == "gfx950" else "aiter_gfx1250_16x4"
    m, row_bytes = plain("x", matrix("x", x_fp4)).shape
    if m < _FEWEST_SHUFFLED_ROWS:
        a = wrapped("x", x_fp4, plain("x_scales", x_scales), "mxfp4")
    else:
        scale = _tiled_scale("x_scales", x_scales, arch)
        a = _by_rows_of_tiles("x", x_fp4, scale, f"{layout}_scales", (m, 2 * row_bytes))
    scale, n = _tiled_scale("w_scales", w_scales, arch, of_weight=True), tiled_rows("w", w_preshuf, row_bytes)
    return multiply(a, _by_rows_of_tiles("w", w_preshuf, scale, layout, (n, 2 * row_bytes)), None, dtype, y)


def _plain_mxfp4(name: str, data: Tensor, scale: Tensor) -> QTensor:
    return wrapped(name, plain(name, matrix(name, data)), plain(f"{name}_scales", scale), "mxfp4")


def gemm_afp4wfp4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: Dtype = None,
    y: Tensor | None = None,
    config: object = None,
    skip_reduce: bool = False,
) -> Tensor:
    """MXFP4 by MXFP4, nothing shuffled. The scales are `[M, K / 32]` and `[N, K / 32]`, with any strides."""
    no_tuning(config, skip_reduce)
    return multiply(_plain_mxfp4("x", x, x_scales), _plain_mxfp4("w", w, w_scales), None, dtype, y)


def gemm_a8wfp4(
    x: Tensor, w: Tensor, y: Tensor, x_scales: Tensor, w_scales: Tensor, dtype: Dtype = None, config: object = None
) -> Tensor:
    """fp8 with a float32 scale per row by MXFP4, nothing shuffled. The output is the third argument."""
    no_tuning(config)
    return multiply(row_scaled("x", plain("x", x), x_scales), _plain_mxfp4("w", w, w_scales), None, dtype, y)
