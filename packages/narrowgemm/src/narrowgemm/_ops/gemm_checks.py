"""Validation of `gemm`'s arguments. It reads shapes, types and devices alone, so tracing shares it."""

from typing import NamedTuple

import torch

from narrowgemm_reference import ACTIVATIONS

from .._tensor.dtypes import FLOATS, check_device, check_tensor, either
from .._tensor.qtensor import QTensor

INT8_K_LIMIT = 1 << 17  # 128 * 128 * K must fit an int32
_OUT_DTYPES = (*FLOATS, torch.int32)


class Options(NamedTuple):
    activation: str | None = None
    out_dtype: torch.dtype | None = None
    fast_accum: bool = False
    batch_invariant: bool = False


def check_types(a: object, w: object, bias: object, out: object, options: Options) -> None:
    if not isinstance(w, QTensor):
        raise TypeError(f"w is a {type(w).__name__}; use a QTensor, from quantize or QTensor.from_parts")
    if not isinstance(a, QTensor):
        check_tensor("a, if not a QTensor,", a, FLOATS)
    if bias is not None:
        check_tensor("bias", bias, FLOATS)
    if out is not None:
        check_tensor("out", out, _OUT_DTYPES)
    if options.activation is not None and options.activation not in tuple(ACTIVATIONS):
        raise ValueError(f"activation is {options.activation!r}; use None or one of {', '.join(ACTIVATIONS)}")
    if options.out_dtype is not None and options.out_dtype not in _OUT_DTYPES:
        raise TypeError(f"out_dtype is {options.out_dtype!r}; use {either(_OUT_DTYPES)}")


def _result_shape(a: torch.Size, w: torch.Size) -> tuple[int, ...]:
    shapes = f"a has shape {list(a)} and w has {list(w)}" if len(a) < 1 or len(w) < 2 or a[-1] != w[-1] else None
    if shapes:
        raise ValueError(f"{shapes}; use [..., M, K] and [..., N, K] with the same K")
    if len(w) == 2:
        return (*a[:-1], w[0])
    leading = list(zip(reversed(a[:-2]), reversed(w[:-2]), strict=False))
    if len(a) == 1 or any(ours != theirs and 1 not in (ours, theirs) for ours, theirs in leading):
        raise ValueError(
            f"a has shape {list(a)} and w has {list(w)}; use [..., M, K] with leading dimensions that broadcast"
        )
    return (*torch.broadcast_shapes(a[:-2], w[:-2]), a[-2], w[-2])


def _result_dtype(
    a: QTensor | torch.Tensor, w: QTensor, bias: torch.Tensor | None, out: torch.Tensor | None, options: Options
) -> torch.dtype:
    default = out.dtype if out is not None else torch.bfloat16 if isinstance(a, QTensor) else a.dtype
    dtype = options.out_dtype or default
    if out is not None and out.dtype != dtype:
        raise TypeError(f"out is {out.dtype} but out_dtype is {dtype}; make them agree, or leave one out")
    int8_pair = isinstance(a, QTensor) and a.format.element == w.format.element == "int8"
    if int8_pair and w.shape[-1] >= INT8_K_LIMIT:
        raise ValueError(f"K is {w.shape[-1]}, so an int8 sum could overflow; use K below {INT8_K_LIMIT}")
    if dtype == torch.int32 and not int8_pair:
        raise TypeError(f"out_dtype is torch.int32, which needs two int8 operands; use {either(FLOATS)}")
    if dtype == torch.int32 and (bias is not None or options.activation is not None):
        raise ValueError("out_dtype is torch.int32, the raw product; leave out bias and activation, or use a float")
    return dtype


def check_call(
    a: QTensor | torch.Tensor, w: QTensor, bias: torch.Tensor | None, out: torch.Tensor | None, options: Options
) -> tuple[tuple[int, ...], torch.dtype]:
    """The result's shape and type."""
    for name, tensor in (("a", a.data if isinstance(a, QTensor) else a), ("bias", bias), ("out", out)):
        if tensor is not None:
            check_device(name, tensor, "w", w.device)
    shape = _result_shape(a.shape, w.shape)
    if bias is not None and bias.shape not in (w.shape[-2:-1], w.shape[:-1]):
        per_matrix = f" or {list(w.shape[:-1])}" if len(w.shape) > 2 else ""
        raise ValueError(f"bias has shape {list(bias.shape)}; use [{w.shape[-2]}]{per_matrix}")
    if out is not None and tuple(out.shape) != shape:
        raise ValueError(f"out has shape {list(out.shape)}; use {list(shape)}")
    return shape, _result_dtype(a, w, bias, out, options)
