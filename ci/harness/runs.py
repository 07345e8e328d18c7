"""Run a call on a named kernel and check everything about it."""

import torch

import narrowgemm as ng
from narrowgemm.backend import journal, pin
from narrowgemm.testing import check_gemm, check_quantized

from .operands import guarded


def checked_gemm(
    kernel, a, w, *, config=None, out_dtype=torch.bfloat16, out_arrangement="dense", accumulator=None, **options
):
    """Asserts that `kernel` ran, wrote nothing outside `out`, and kept every element within its bound."""
    leading = () if options.get("offsets") is not None else torch.broadcast_shapes(a.shape[:-2], w.shape[:-2])
    shape = (*leading, a.shape[-2], w.shape[-2] // (2 if options.get("gate") else 1))
    out = guarded(shape, out_dtype, w.device, out_arrangement)
    with pin(kernel, config), journal() as ran:
        y = ng.gemm(a, w, out=out.tensor, **options).clone()
        check_gemm(y, a, w, out=out.tensor, accumulator=accumulator, **options)
    assert [choice.kernel.name for choice in ran] == [kernel]
    out.check_and_poison()
    return y


def checked_quantize(kernel, x, format, *, config=None, layout="plain", **options):
    """Asserts that `kernel` ran and gave the reference's bytes."""
    with pin(kernel, config), journal() as ran:
        q = ng.quantize(x, format, layout=layout, **options)
    assert [choice.kernel.name for choice in ran] == [kernel]
    check_quantized(q, x, **options)
    return q
