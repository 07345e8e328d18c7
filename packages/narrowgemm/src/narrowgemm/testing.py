"""Checking torch results against the numpy reference, element by element."""

from typing import Any

import numpy as np
import torch

import narrowgemm_reference as reference

from ._ops.explain import explain
from ._tensor.arrays import NUMPY_TYPES, to_numpy, to_reference
from ._tensor.qtensor import QTensor

__all__ = ["check_gemm", "check_quantized", "expect_gemm"]


def expect_gemm(
    a: QTensor | torch.Tensor,
    w: QTensor,
    *,
    accumulator: str,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
) -> reference.Expected:
    """The exact result of a `gemm` call and each element's bound."""
    operands: Any = (to_reference(a), to_reference(w))
    if out_dtype == torch.int32:
        exact = reference.integer_gemm(*operands).astype(np.float64)
        return reference.Expected(exact, np.zeros_like(exact), np.inf)
    return reference.expect(
        *operands,
        bias=None if bias is None else to_numpy(bias),
        activation=activation,
        out_dtype=NUMPY_TYPES[out_dtype],
        accumulator=accumulator,
    )


def check_gemm(y: torch.Tensor, a: QTensor | torch.Tensor, w: QTensor, **options: Any) -> float:
    """Raise `MismatchError` unless `y` is `gemm(a, w, **options)` within the chosen kernel's bound.

    Returns the greatest share of its bound that any element uses.
    """
    options.setdefault("out_dtype", y.dtype)
    accumulator = explain(a, w, **options).accumulator
    bias, activation = options.get("bias"), options.get("activation")
    expected = expect_gemm(a, w, accumulator=accumulator, out_dtype=y.dtype, bias=bias, activation=activation)
    return expected.check(to_numpy(y))


def check_quantized(
    q: QTensor, x: torch.Tensor, *, scale: torch.Tensor | None = None, rounding: str | None = None
) -> None:
    """Raise `MismatchError` unless `q` holds the reference's bytes for `x`."""
    static = None if scale is None else to_numpy(scale)
    expected, plain = reference.quantize(to_numpy(x), q.format, scale=static, rounding=rounding), q.plain()
    for name, part, wanted in (("scale", plain.scale, expected.scale), ("data", plain.data, expected.data)):
        bits = f"u{wanted.itemsize}"
        held, wanted = to_numpy(part).view(bits), wanted.view(bits)
        if held.shape != wanted.shape:
            raise reference.MismatchError(f"{name} has shape {list(held.shape)}, not {list(wanted.shape)}")
        wrong = np.argwhere(held != wanted)
        if len(wrong):
            at = tuple(wrong[0].tolist())
            raise reference.MismatchError(
                f"{len(wrong)} of {held.size} entries of {name} differ; "
                f"the first, at {list(at)}, is {held[at]:#x} and should be {wanted[at]:#x}"
            )
