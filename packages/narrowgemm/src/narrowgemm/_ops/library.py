"""The `torch.library` ops that tracing records. Eager calls go round them, to save host time.

One-byte data and scales cross as uint8, because `opcheck` cannot compare float8 tensors.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from narrowgemm_formats import Format

from .._tensor.dequantize import decode
from .._tensor.dtypes import STORAGE, as_bytes
from .._tensor.qtensor import QTensor, typed
from .gemm import multiply
from .gemm_checks import Options, check_call
from .quantize import allocate, encode

_REAL = (Tensor, torch.nn.Parameter)


def is_traced(*tensors: Tensor) -> bool:
    """Whether a tensor may stand for a real one, as under torch.compile or export."""
    for tensor in tensors:
        if type(tensor) not in _REAL or tensor.is_meta:
            return True
    return is_compiling()


def flattened(value: QTensor | Tensor) -> tuple[Tensor, Tensor | None, str | None, str, Sequence[int]]:
    """An operand as the five arguments that the ops take for it."""
    if isinstance(value, QTensor):
        return as_bytes(value.data), as_bytes(value.scale), value.format.name, value.layout, list(value.shape)
    return value.detach(), None, None, "plain", list(value.shape)


def _quantized(data: Tensor, scale: Tensor, format: str, layout: str, shape: Sequence[int]) -> QTensor:
    q = typed(data, scale, Format.of(format), layout, shape)
    return QTensor.from_parts(q.data, q.scale, q.format, layout=layout, shape=shape)


def _operand(
    data: Tensor, scale: Tensor | None, format: str | None, layout: str, shape: Sequence[int]
) -> QTensor | Tensor:
    return data if scale is None or format is None else _quantized(data, scale, format, layout, shape)


def _bytes_of(q: QTensor) -> tuple[Tensor, Tensor]:
    return as_bytes(q.data), as_bytes(q.scale)


@torch.library.custom_op("narrowgemm::quantize", mutates_args=())
def quantize(x: Tensor, format: str, rounding: str | None, layout: str) -> tuple[Tensor, Tensor]:
    parsed = Format.of(format)
    return _bytes_of(encode(x, parsed, None, parsed.scale_rule(rounding), layout))


@quantize.register_fake
def _(x: Tensor, format: str, rounding: str | None, layout: str) -> tuple[Tensor, Tensor]:
    return _bytes_of(allocate(x, Format.of(format), layout))


@torch.library.custom_op("narrowgemm::quantize_static", mutates_args=())
def quantize_static(x: Tensor, scale: Tensor, format: str) -> Tensor:
    parsed = Format.of(format)
    scale = scale.view(STORAGE[parsed.scale]).view(parsed.plain_scale_shape(scale.shape, x.shape))
    return as_bytes(encode(x, parsed, scale, None, "plain").data)


@quantize_static.register_fake
def _(x: Tensor, scale: Tensor, format: str) -> Tensor:
    return as_bytes(allocate(x, Format.of(format), "plain", scale).data)


@torch.library.custom_op("narrowgemm::dequantize", mutates_args=())
def dequantize(
    data: Tensor, scale: Tensor, format: str, layout: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return decode(_quantized(data, scale, format, layout, shape), dtype)


@dequantize.register_fake
def _(data: Tensor, scale: Tensor, format: str, layout: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return data.new_empty(shape, dtype=dtype)


GEMM_ARGUMENTS = (
    "Tensor a, Tensor? a_scale, str? a_format, str a_layout, SymInt[] a_shape, "
    "Tensor w, Tensor w_scale, str w_format, str w_layout, SymInt[] w_shape, "
    "Tensor? bias, str? activation, ScalarType? out_dtype, bool fast_accum, bool batch_invariant"
)


def gemm_call(
    flat: Sequence[Any], out: Tensor | None
) -> tuple[QTensor | Tensor, QTensor, Tensor | None, Tensor | None, Options]:
    return _operand(*flat[:5]), _quantized(*flat[5:10]), flat[10], out, Options(*flat[11:])


@torch.library.custom_op("narrowgemm::gemm", mutates_args=(), schema=f"({GEMM_ARGUMENTS}) -> Tensor")
def gemm(*flat: Any) -> Tensor:
    return multiply(*gemm_call(flat, None))


@gemm.register_fake
def gemm_result(*flat: Any) -> Tensor:
    shape, dtype = check_call(*gemm_call(flat, None))
    return cast(Tensor, flat[0]).new_empty(shape, dtype=dtype)


@torch.library.custom_op(
    "narrowgemm::gemm_out", mutates_args=("out",), schema=f"(Tensor(a!) out, {GEMM_ARGUMENTS}) -> ()"
)
def gemm_out(out: Tensor, *flat: Any) -> None:
    multiply(*gemm_call(flat, out))


@gemm_out.register_fake
def _(out: Tensor, *flat: Any) -> None:
    check_call(*gemm_call(flat, out))
