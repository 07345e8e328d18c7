"""AITER's quantizers. Its int8 truncates toward zero, and its two MXFP4 quantizers have different scale rules."""

import torch
from torch import Tensor

from narrowgemm_formats import Format

from ..._ops.api import quantize
from ..._tensor.dtypes import check_device, check_tensor
from ._arguments import FAMILIES, family, matrix, only
from ._shuffles import with_spare_rows

_ELEMENTS = {"int8": "int8", "fp8": "e4m3fn", "bf8": "e5m2"}
_GROUPED = {
    (dtype, size): Format(element=_ELEMENTS[kind], scale="float32", block=(1, size))
    for dtype, kind in FAMILIES.items()
    for size in (None, 32, 64, 128)
}


def _in_groups(x: Tensor, name: str, dtype: torch.dtype, size: int | None = None) -> tuple[Tensor, Tensor]:
    family(name, dtype)
    q = quantize(x, _GROUPED[dtype, size])
    if dtype != torch.int8:
        return q.data, q.scale
    scale = q.scale if size is None else q.scale.repeat_interleave(size, -1)[..., : x.shape[-1]]
    return (x.detach().float() / scale).nan_to_num(0).to(torch.int8), q.scale


def _all_rows(num_rows: object, num_rows_factor: object) -> None:
    only("num_rows", num_rows, None)
    only("num_rows_factor", num_rows_factor, 1)


def pertoken_quant(
    x: Tensor,
    scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Data and `[..., 1]` scales. `x_scale` multiplies `x` first, as in SmoothQuant."""
    only("scale", scale, None)
    only("scale_dtype", scale_dtype, torch.float32)
    only("dtypeMax", dtypeMax, None)
    return _in_groups(x if x_scale is None else x.float() * x_scale, "quant_dtype", quant_dtype)


def per_token_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """Data and `[..., 1]` scales."""
    _all_rows(num_rows, num_rows_factor)
    return pertoken_quant(x, scale, quant_dtype=quant_dtype)


def dynamic_per_token_scaled_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    scale_ub: Tensor | None = None,
    shuffle_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> None:
    """Fills `out` and `scales`."""
    only("scale_ub", scale_ub, None)
    only("shuffle_scale", shuffle_scale, False)
    _all_rows(num_rows, num_rows_factor)
    check_tensor("scales", scales, (torch.float32,))
    data, scale = _in_groups(input, "out", out.dtype)
    for name, given, made in (("out", out, data), ("scales", scales, scale)):
        check_device(name, given, "input", input.device)
        if given.numel() != made.numel():
            raise ValueError(f"{name} has shape {list(given.shape)}; use {list(made.shape)}")
    out.copy_(data.view(out.shape))
    scales.copy_(scale.view(scales.shape))


def dynamic_per_token_quant_fp8_i8(qx: Tensor, x_in: Tensor, scale_out: Tensor) -> tuple[Tensor, Tensor]:
    """Fills `qx` and `scale_out`, and returns them."""
    dynamic_per_token_scaled_quant(qx, x_in, scale_out)
    return qx, scale_out


def per_group_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    group_size: int = 128,
    transpose_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """Data and `[..., K / group_size]` scales."""
    only("scale", scale, None)
    only("group_size", group_size, 32, 64, 128)
    only("transpose_scale", transpose_scale, False)
    _all_rows(num_rows, num_rows_factor)
    return _in_groups(x, "quant_dtype", quant_dtype, group_size)


def _typed_mxfp4(x: Tensor, rounding: str, shuffle: bool) -> tuple[Tensor, Tensor]:
    q = quantize(matrix("x", x), "mxfp4", rounding=rounding, layout="aiter_gfx950_scales" if shuffle else "plain")
    scale = with_spare_rows(q.scale) if shuffle else q.scale
    return q.data.view(torch.float4_e2m1fn_x2), scale.view(torch.float8_e8m0fnu)


def per_1x32_f4_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.float4_e2m1fn_x2,
    shuffle: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """MXFP4 by the rceil rule, in torch's fp4 and e8m0 types. `shuffle` gives the scales that `gemm_a4w4` takes."""
    only("scale", scale, None)
    only("quant_dtype", quant_dtype, torch.float4_e2m1fn_x2)
    _all_rows(num_rows, num_rows_factor)
    return _typed_mxfp4(x, "rceil", shuffle)


def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even", shuffle: bool = False) -> tuple[Tensor, Tensor]:
    """MXFP4 by the even rule: uint8, with column-major scales. With `shuffle`, as `per_1x32_f4_quant_hip` gives."""
    only("scaling_mode", scaling_mode, "even")
    if shuffle:
        return _typed_mxfp4(x, "even", shuffle)
    q = quantize(matrix("x", x), "mxfp4", rounding="even")
    return q.data, q.scale.T.contiguous().T
