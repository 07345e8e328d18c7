"""AITER's quantizers. Its int8 truncates toward zero, and its two MXFP4 quantizers have different scale rules."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from narrowgemm import Format, QTensor, quantize
from narrowgemm_formats import FORMATS, ceil_div

from ..._tensor.dtypes import check_device, check_tensor
from ._arguments import FAMILIES, family, matrix, only, tensor, wrapped
from ._orders import PLAIN, SCALE_TILES, TRANSPOSED, marked
from ._shuffles import shuffled_scale_shape
from .dtypes import fp4x2, fp8, fp8_e8m0

Pair = tuple[Tensor, Tensor]

_ELEMENTS = {"int8": "int8", "fp8": "e4m3fn", "bf8": "e5m2"}
_GROUP_SIZES = (32, 64, 128)
_FLOAT_SCALED = {
    (dtype, block): Format(element=_ELEMENTS[kind], scale="float32", block=block)
    for dtype, kind in FAMILIES.items()
    for block in ((None, None), (1, None), *((1, size) for size in _GROUP_SIZES))
}
_E8M0_SCALED = {size: Format(element="e4m3fn", scale="e8m0", block=(1, size)) for size in _GROUP_SIZES}


def _float_scaled(name: str, dtype: torch.dtype, block: tuple[int | None, int | None]) -> Format:
    family(name, dtype)
    return _FLOAT_SCALED[dtype, block]


def _encode(x: Tensor, format: Format, out: QTensor | None = None, **options: Any) -> QTensor:
    q = quantize(x, format, out=out, **options)
    if format.element == "int8":
        size = format.block[1]
        scale = q.scale if size is None else q.scale.repeat_interleave(size, -1)[..., : x.shape[-1]]
        q.data.copy_((x.detach().float() / scale).nan_to_num(0).clamp(-128, 127))
    return q


def _given(name: str, value: Tensor, shape: tuple[int, ...], x: Tensor) -> Tensor:
    """An output that the caller allocated, in any shape of the right size."""
    check_device(name, tensor(name, value), "input", x.device)
    if value.shape != shape and (value.numel() != torch.Size(shape).numel() or not value.is_contiguous()):
        raise ValueError(f"{name} has shape {list(value.shape)}; use {list(shape)}")
    return value.view(shape)


def _fill(out: Tensor, x: Tensor, scale: Tensor, block: tuple[int | None, int | None], static: bool = False) -> None:
    format = _float_scaled("out", tensor("out", out).dtype, block)
    check_tensor("scale", scale, (torch.float32,))
    scale = _given("scale", scale, format.scale_shape(tensor("input", x).shape), x)
    q = wrapped("out", _given("out", out, tuple(x.shape), x), scale, format)
    _encode(x, format, q, **({"scale": q.scale} if static else {}))


def _dynamic_for_all_rows(scale: object, num_rows: object, num_rows_factor: object) -> None:
    only("scale", scale, None)
    only("num_rows", num_rows, None)
    only("num_rows_factor", num_rows_factor, 1)


def static_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """Fills `out`."""
    _fill(out, input, scale, (None, None), static=True)


def dynamic_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """Fills `out` and `scale`."""
    _fill(out, input, scale, (None, None))


def per_tensor_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> Pair:
    """Data and a scale of shape `[1]`, which is static if it is given."""
    _dynamic_for_all_rows(None, num_rows, num_rows_factor)
    family("quant_dtype", quant_dtype)
    data = tensor("x", x).new_empty(x.shape, dtype=quant_dtype)
    found = x.new_empty(1, dtype=torch.float32) if scale is None else scale
    _fill(data, x, found, (None, None), static=scale is not None)
    return data, found.view(1)


def pertoken_quant(
    x: Tensor,
    scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,
) -> Pair:
    """Data and `[..., 1]` scales. `x_scale` multiplies `x` first, as in SmoothQuant."""
    only("scale", scale, None)
    only("scale_dtype", scale_dtype, torch.float32)
    only("dtypeMax", dtypeMax, None)
    q = _encode(x if x_scale is None else x.float() * x_scale, _float_scaled("quant_dtype", quant_dtype, (1, None)))
    return marked(q.data, PLAIN), q.scale


def per_token_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> Pair:
    """Data and `[..., 1]` scales."""
    _dynamic_for_all_rows(scale, num_rows, num_rows_factor)
    return pertoken_quant(x, quant_dtype=quant_dtype)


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
    _dynamic_for_all_rows(None, num_rows, num_rows_factor)
    _fill(out, input, scales, (1, None))


def dynamic_per_token_quant_fp8_i8(qx: Tensor, x_in: Tensor, scale_out: Tensor) -> Pair:
    """Fills `qx` and `scale_out`, and returns them."""
    dynamic_per_token_scaled_quant(qx, x_in, scale_out)
    return qx, scale_out


def _new_data(x: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    return x.new_empty(format.data_shape(x.shape), dtype=dtype)


def _column_major(x: Tensor, format: Format, dtype: torch.dtype, **options: Any) -> QTensor:
    """A matrix `x`, with its scales stored group by group."""
    scale_dtype = torch.uint8 if format.scale == "e8m0" else torch.float32
    scale = x.new_empty(format.scale_shape(x.shape)[::-1], dtype=scale_dtype).T
    return _encode(x, format, QTensor.from_parts(_new_data(x, format, dtype), scale, format), **options)


def _mx(x: Tensor, format: Format, shuffle: bool, **options: Any) -> Pair:
    """In torch's own types. As in AITER, the spare rows of shuffled scales are not written."""
    dtype = fp4x2 if format.element == "e2m1" else fp8
    if not shuffle:
        q = _encode(x, format, **options)
        return marked(q.data.view(dtype), PLAIN), marked(q.scale.view(fp8_e8m0), PLAIN)
    rows, k = matrix("x", x).shape
    data = _new_data(x, format, torch.uint8)
    scale = x.new_empty(shuffled_scale_shape(rows, ceil_div(k, 32)), dtype=torch.uint8)
    out = QTensor.from_parts(data, scale, format, layout="aiter_gfx950_scales", hadamard=options.get("hadamard"))
    _encode(x, format, out, **options)
    return marked(data.view(dtype), PLAIN), marked(scale.view(fp8_e8m0), SCALE_TILES["gfx950"])


def per_group_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    group_size: int = 128,
    transpose_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype = torch.float32,
) -> Pair:
    """Data and `[..., K / group_size]` scales, which keep that shape when their bytes are transposed.

    For e8m0 scales in groups of 32, `transpose_scale` shuffles them instead.
    """
    _dynamic_for_all_rows(scale, num_rows, num_rows_factor)
    only("group_size", group_size, *_GROUP_SIZES)
    only("scale_type", scale_type, torch.float32, fp8_e8m0)
    if scale_type == torch.float32:
        format, rounding = _float_scaled("quant_dtype", quant_dtype, (1, group_size)), None
    else:
        only("quant_dtype", quant_dtype, fp8)
        format, rounding = _E8M0_SCALED[group_size], "rceil"
        if group_size == 32:
            return _mx(x, format, transpose_scale, rounding=rounding)
    if not transpose_scale:
        q = _encode(x, format, rounding=rounding)
        return marked(q.data, PLAIN), marked(q.scale.view(scale_type), PLAIN)
    q = _column_major(torch.atleast_2d(tensor("x", x)).flatten(0, -2), format, quant_dtype, rounding=rounding)
    return q.data.view(x.shape), marked(q.scale.T.view(format.scale_shape(x.shape)).view(scale_type), TRANSPOSED)


def per_1x32_mx_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = fp4x2,
    shuffle: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype | None = None,
    *,
    hadamard_rotate: bool = False,
) -> Pair:
    """MXFP4 or MXFP8 by the rceil rule; but fp8 has float32 scales unless `scale_type` is e8m0.

    `shuffle` gives the scales that `gemm_a4w4` takes. `hadamard_rotate` first rotates each block of 32.
    """
    _dynamic_for_all_rows(scale, num_rows, num_rows_factor)
    only("quant_dtype", quant_dtype, fp4x2, fp8)
    only("scale_type", scale_type, None, fp8_e8m0, *[torch.float32] * (quant_dtype == fp8))
    hadamard = 32 if hadamard_rotate else None
    if quant_dtype == fp8 and scale_type != fp8_e8m0:
        only("shuffle", shuffle, False)
        q = _encode(matrix("x", x), _FLOAT_SCALED[fp8, (1, 32)], hadamard=hadamard)
        return q.data, q.scale
    format = FORMATS["mxfp8" if quant_dtype == fp8 else "mxfp4"]
    return _mx(matrix("x", x), format, shuffle, rounding="rceil", hadamard=hadamard)


def per_1x32_f4_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = fp4x2,
    shuffle: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    *,
    hadamard_rotate: bool = False,
) -> Pair:
    """`per_1x32_mx_quant_hip` for MXFP4."""
    only("quant_dtype", quant_dtype, fp4x2)
    return per_1x32_mx_quant_hip(x, scale, fp4x2, shuffle, num_rows, num_rows_factor, hadamard_rotate=hadamard_rotate)


def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even", shuffle: bool = False) -> Pair:
    """MXFP4 by the even rule, as uint8. With `shuffle`, as `per_1x32_f4_quant_hip` gives it."""
    only("scaling_mode", scaling_mode, "even")
    if shuffle:
        return _mx(x, FORMATS["mxfp4"], shuffle, rounding="even")
    if matrix("x", x).shape[0] % 4:  # the GEMMs load column-major scales by words, and would copy these first
        q = quantize(x, "mxfp4", rounding="even")
    else:
        q = _column_major(x, FORMATS["mxfp4"], torch.uint8, rounding="even")
    return marked(q.data, PLAIN), marked(q.scale, PLAIN)


class QuantType(IntEnum):
    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5
    per_256x128 = 6
    per_1024x128 = 7


def _unquantized(x: Tensor, *arguments: object, **keywords: object) -> tuple[Tensor, None]:
    return x, None


_HIP_QUANTIZERS: dict[int, Callable[..., tuple[Tensor, Tensor | None]]] = {
    QuantType.No: _unquantized,
    QuantType.per_Tensor: per_tensor_quant_hip,
    QuantType.per_Token: per_token_quant_hip,
    QuantType.per_1x32: per_1x32_mx_quant_hip,
    QuantType.per_1x128: per_group_quant_hip,
}


def get_hip_quant(qType: QuantType) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """The quantizer of that type. As in AITER, blocks of many rows have none."""
    only("qType", qType, *_HIP_QUANTIZERS)
    return _HIP_QUANTIZERS[qType]
