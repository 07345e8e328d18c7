"""Checking torch results against the reference, element by element.

A product on a GPU is checked there, in float64, so that real sizes take moments.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import narrowgemm_reference as reference
from narrowgemm_formats import Format

from ._ops.explain import explain
from ._ops.norm import Norm
from ._ops.quantize import quantize
from ._tensor.arrays import NUMPY_TYPES, to_numpy, to_reference
from ._tensor.dequantize import decode
from ._tensor.experts import Experts
from ._tensor.qtensor import QTensor, unwrapped

__all__ = ["check_gemm", "check_moe", "check_quantized", "expect_gemm"]

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class _Stack:
    """Plain [E, N, K] weights on a GPU, which are dequantized one matrix at a time."""

    q: QTensor

    @property
    def shape(self) -> torch.Size:
        return self.q.shape

    def __getitem__(self, index: int) -> torch.Tensor:
        return decode(self.q.map(lambda part: part[index] if part.ndim == 3 else part), torch.float64)


def _operand(value: QTensor | torch.Tensor | None, *, on_gpu: bool, stacked: bool = False) -> Any:
    value = unwrapped(value)
    if value is None or not on_gpu:
        return None if value is None else to_reference(value)
    if isinstance(value, QTensor):
        return _Stack(value.plain()) if stacked else decode(value, torch.float64)
    return value.detach()


def _expect(
    a: Any, w: Any, *, on_gpu: bool, out_dtype: torch.dtype, accumulator: str, **options: Any
) -> reference.Expected:
    tensors = {name: _operand(options.get(name), on_gpu=on_gpu) for name in ("bias", "offsets", "counts")}
    epilogue = {name: options.get(name) for name in ("activation", "gate")}
    return reference.expect(a, w, out_dtype=NUMPY_TYPES[out_dtype], accumulator=accumulator, **tensors, **epilogue)


def expect_gemm(
    a: QTensor | torch.Tensor, w: QTensor, *, accumulator: str, out_dtype: torch.dtype, **options: Any
) -> reference.Expected:
    """The exact result of `gemm(a, w, **options)` and each element's bound, as numpy arrays."""
    operands = (_operand(a, on_gpu=False), _operand(w, on_gpu=False))
    return _expect(*operands, on_gpu=False, out_dtype=out_dtype, accumulator=accumulator, **options)


def check_gemm(
    y: torch.Tensor, a: QTensor | torch.Tensor, w: QTensor, *, accumulator: str | None = None, **options: Any
) -> float:
    """Raise `MismatchError` unless `y` is `gemm(a, w, **options)` within the chosen kernel's bound, or `accumulator`'s.

    Returns the greatest share of its bound that any element uses.
    """
    options["out_dtype"] = y.dtype
    options["accumulator"] = accumulator or explain(a, w, **options).accumulator
    if not y.is_cuda or y.dtype == torch.int32 or y.ndim < 2:
        return expect_gemm(a, w, **options).check(to_numpy(y))
    grouped = options.get("offsets") is not None
    values, weight = _operand(a, on_gpu=True), _operand(w, on_gpu=True, stacked=grouped)
    rows = max(1, y.shape[-2]) if grouped or options.get("counts") is not None else _ROWS_AT_ONCE
    if y.shape[-2] != values.shape[-2]:
        raise reference.MismatchError(f"the output has {y.shape[-2]} rows, not {values.shape[-2]}")
    chunks = zip(values.split(rows, -2), y.detach().split(rows, -2), strict=True)
    return max(_expect(part, weight, on_gpu=True, **options).check(actual) for part, actual in chunks)


def _check_bits(name: str, held: Any, wanted: Any) -> None:
    held, wanted = (part.view(f"u{wanted.itemsize}") for part in (held, wanted))
    if held.shape != wanted.shape:
        raise reference.MismatchError(f"{name} has shape {list(held.shape)}, not {list(wanted.shape)}")
    wrong = np.argwhere(held != wanted)
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise reference.MismatchError(
            f"{len(wrong)} of {held.size} entries of {name} differ; "
            f"the first, at {list(at)}, is {held[at]:#x} and should be {wanted[at]:#x}"
        )


def check_quantized(
    q: QTensor,
    x: torch.Tensor,
    *,
    scale: torch.Tensor | None = None,
    rounding: str | None = None,
    global_scale: torch.Tensor | None = None,
    norm: Norm | None = None,
    residual: torch.Tensor | None = None,
    gate: reference.Gate | None = None,
    multiplier: torch.Tensor | None = None,
    hadamard: int | None = None,
    new_residual: torch.Tensor | None = None,
) -> None:
    """Raise `MismatchError` unless `q` holds the reference's bytes for `x`, or for a fused call lies within its bound.

    `residual` is a copy from before the call, and `new_residual` the tensor that the call overwrote.
    """
    held, values = _operand(q, on_gpu=False), to_numpy(x)
    static = {"scale": _operand(scale, on_gpu=False), "global_scale": _operand(global_scale, on_gpu=False)}
    steps: dict[str, Any] = {"gate": gate, "multiplier": _operand(multiplier, on_gpu=False), "hadamard": hadamard}
    if norm is not None:
        weight, bias = (_operand(part, on_gpu=False) for part in (norm.weight, norm.bias))
        steps |= {"norm": norm.kind, "eps": norm.eps, "norm_weight": weight, "norm_bias": bias}
    inexact = any(step is not None for step in steps.values())
    if inexact or residual is not None:
        fused = reference.prologue(values, residual=_operand(residual, on_gpu=False), **steps)
        values = fused.value
        if new_residual is not None:
            summed = np.asarray(fused.residual, np.float64)
            reference.Expected(summed, np.zeros_like(summed), 0).check(to_numpy(new_residual))
    expected = reference.quantize(values, q.format, rounding=rounding, **static)
    for name in ("scale", "global_scale", "zero_point", "data"):
        if getattr(expected, name) is not None and (not inexact or static.get(name) is not None):
            _check_bits(name, getattr(held, name), getattr(expected, name))
    if inexact:
        fused.check(held, static=scale is not None, rounding=rounding)


def _first_operand(x: QTensor | torch.Tensor, experts: Experts) -> QTensor | torch.Tensor:
    format = experts.activations
    if isinstance(x, QTensor) or not isinstance(format, Format):
        return x
    given = experts.input_scales[0] if experts.input_scales else None
    static: dict[str, Any] = {"global_scale" if format.global_scale else "scale": given}
    return quantize(x, format, hadamard=experts.gate_up.hadamard, **static)


def check_moe(
    y: torch.Tensor,
    x: QTensor | torch.Tensor,
    experts: Experts,
    ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    worst_case: bool = False,
    **options: Any,
) -> float:
    """Raise `MismatchError` unless `y` is `moe(x, experts, ids, weights, **options)` within its kernels' bound.

    The default bound takes rounding errors to be independent. Data made to defeat that needs `worst_case`.
    Returns the greatest share of its bound that any element uses.
    """
    on_gpu, plain, weighted = y.is_cuda, experts.plain(), options.get("weight_input", False)
    steps = explain(x, experts, ids, weights, **{"out": y} | options).steps
    accumulator = max((step.accumulator for step in steps), key=reference.ACCUMULATORS.__getitem__, default="float32")
    if weighted and isinstance(x, torch.Tensor):
        x = (x[:, None].float() * weights[..., None].float()).to(x.dtype).flatten(0, 1)
    layer = reference.Experts(
        _operand(plain.gate_up, on_gpu=on_gpu, stacked=True),
        _operand(plain.down, on_gpu=on_gpu, stacked=True),
        plain.gate,
        gate_up_bias=_operand(plain.gate_up_bias, on_gpu=on_gpu),
        down_bias=_operand(plain.down_bias, on_gpu=on_gpu),
        intermediate=plain.intermediate if isinstance(plain.intermediate, Format) else None,
        intermediate_scale=to_numpy(plain.input_scales[1]) if plain.input_scales else None,
        hadamard=plain.down.hadamard,
    )
    expected = reference.expect_moe(
        _operand(_first_operand(x, plain), on_gpu=on_gpu),
        layer,
        to_numpy(ids),
        None if weighted else _operand(weights, on_gpu=on_gpu),
        out_dtype=NUMPY_TYPES[y.dtype],
        accumulator=accumulator,
        expert_map=_operand(options.get("expert_map"), on_gpu=False),
        worst_case=worst_case,
    )
    return expected.check(_operand(y, on_gpu=on_gpu))
