"""`quantize`, `dequantize` and `gemm`: argument checks, then the op or the direct call."""

import torch
from torch.compiler import is_compiling

from narrowgemm_formats import Format

from .._dispatch.replay import replayed
from .._tensor.dequantize import decode
from .._tensor.dtypes import FLOATS, as_bytes, as_stored, check_device, check_tensor, either
from .._tensor.qtensor import QTensor, checked_layout, in_layout, typed
from . import library as _ops
from .gemm import multiply
from .gemm_checks import Options, check_types
from .quantize import encode

_FLOAT32 = torch.finfo(torch.float32)


def _static_scale(scale: torch.Tensor | float, x: torch.Tensor, format: Format) -> torch.Tensor:
    if isinstance(scale, int | float) and format.per_tensor and format.scale == "float32":
        if not _FLOAT32.tiny <= scale <= _FLOAT32.max:
            raise ValueError(f"scale is {scale}; use a positive, normal float32")
        return torch.full((1,), scale, dtype=torch.float32, device=x.device)
    stored = as_stored("scale", scale, format.scale, format)  # type: ignore[arg-type]
    check_device("scale", stored, "x", x.device)
    return stored.view(format.plain_scale_shape(stored.shape, x.shape))


def quantize(
    x: torch.Tensor,
    format: Format | str,
    *,
    scale: torch.Tensor | float | None = None,
    rounding: str | None = None,
    layout: str = "plain",
) -> QTensor:
    """Quantize `[..., K]` floats. `scale` makes it static; `rounding` picks the MX scale rule."""
    check_tensor("x", x, FLOATS)
    format = Format.of(format)
    format.data_shape(x.shape)
    rule = format.scale_rule(rounding)
    checked_layout(layout, format, x.shape)
    if scale is None:
        if _ops.is_traced(x):
            data, scales = _ops.quantize(x.detach(), format.name, rule, layout)
            return typed(data, scales, format, layout, x.shape)
        return encode(x, format, None, rule, layout)
    if rounding is not None:
        raise ValueError(f"rounding is {rounding!r}, but a static scale is not rounded; leave one of them out")
    scale = _static_scale(scale, x, format)
    if _ops.is_traced(x):
        data = _ops.quantize_static(x.detach(), as_bytes(scale), format.name)
        return in_layout(typed(data, scale, format, "plain", x.shape), layout)
    return in_layout(encode(x, format, scale, None, "plain"), layout)


def dequantize(q: QTensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The values that `q` stands for."""
    if not isinstance(q, QTensor):
        raise TypeError(f"q is a {type(q).__name__}; use a QTensor")
    if dtype not in (*FLOATS, torch.float64):
        raise TypeError(f"dtype is {dtype!r}; use {either((*FLOATS, torch.float64))}")
    if _ops.is_traced(q.data):
        values: torch.Tensor = _ops.dequantize(*_ops.flattened(q), dtype)
        return values
    return decode(q, dtype)


def gemm(
    a: QTensor | torch.Tensor,
    w: QTensor,
    *,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """`activation(a @ w.T + bias)`, for `a` of shape `[..., M, K]` and `w` of `[N, K]` or `[..., N, K]`.

    The output type defaults to `out`'s, else a float `a`'s, else bf16. `fast_accum` lets Hopper keep
    its short fp8 accumulator for all of K. With `batch_invariant`, a row's bits depend on that row alone.
    """
    if out is None and not is_compiling():
        repeated = replayed(a, w, bias, (activation, out_dtype, fast_accum, batch_invariant))
        if repeated is not None:
            return repeated
    options = Options(activation, out_dtype, fast_accum, batch_invariant)
    check_types(a, w, bias, out, options)
    if not _ops.is_traced(a.data if isinstance(a, QTensor) else a, w.data):
        return multiply(a, w, bias, out, options)
    flat = (*_ops.flattened(a), *_ops.flattened(w), None if bias is None else bias.detach(), *options)
    if out is None:
        result: torch.Tensor = _ops.gemm(*flat)
        return result
    _ops.gemm_out(out, *flat)
    return out
