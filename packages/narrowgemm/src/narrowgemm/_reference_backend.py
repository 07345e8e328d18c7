"""The numpy reference as a back end, so that every call works on CPU tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import narrowgemm_reference as reference
from narrowgemm_formats import Format

from ._tensor.arrays import NUMPY_TYPES, copy_into, to_numpy
from .backend import Backend, GemmKernel, GemmProblem, Operand, Plan, QuantizeKernel, QuantizeProblem, Tensors, View


def _viewed(tensor: torch.Tensor, view: View | None) -> torch.Tensor:
    assert view is not None
    return tensor.detach().as_strided(view.shape, view.strides)


def _scales(tensor: torch.Tensor, view: View | None, format: Format) -> NDArray[Any]:
    scales = to_numpy(_viewed(tensor, view))
    return scales.reshape(1) if format.per_tensor and scales.size == 1 else scales


def _operand(tensors: Tensors, name: str, operand: Operand) -> Any:
    data = to_numpy(_viewed(tensors[name], operand.data))
    if operand.format is None:
        return data
    scales = _scales(tensors[f"{name}_scale"], operand.scale, operand.format)
    return reference.Quantized(np.ascontiguousarray(data), scales, operand.format)


def _multiply(problem: GemmProblem, tensors: Tensors) -> None:
    a, w = _operand(tensors, "a", problem.a), _operand(tensors, "w", problem.w)
    out = _viewed(tensors["out"], problem.out)
    if out.dtype == torch.int32:
        copy_into(out, reference.integer_gemm(a, w))
        return
    bias = None if problem.epilogue.bias is None else to_numpy(_viewed(tensors["bias"], problem.epilogue.bias))
    y = reference.gemm(a, w, bias=bias, activation=problem.epilogue.activation, batch_invariant=problem.batch_invariant)
    with np.errstate(over="ignore", invalid="ignore"):
        copy_into(out, y.astype(NUMPY_TYPES[out.dtype]))


def _quantize(problem: QuantizeProblem, tensors: Tensors) -> None:
    scale = _scales(tensors["scale"], problem.out.scale, problem.format) if problem.static else None
    x = to_numpy(_viewed(tensors["x"], problem.x))
    q = reference.quantize(x, problem.format, scale=scale, rounding=problem.rounding)
    copy_into(tensors["data"], q.data)
    if not problem.static:
        copy_into(tensors["scale"], q.scale)


class _Reference:
    backend = "reference"
    rank = -1

    def rejects(self, problem: object) -> str | None:
        return None

    def configs(self, problem: object) -> Sequence[None]:
        return [None]


class ReferenceGemm(_Reference, GemmKernel[None]):
    name = "reference.gemm"
    features = frozenset({"bias", "activation", "fast_accum", "batch_invariant"})

    def accumulator(self, problem: GemmProblem, config: None) -> str:
        return "float64"

    def plan(self, problem: GemmProblem, config: None) -> Plan:
        return Plan((partial(_multiply, problem),))


class ReferenceQuantize(_Reference, QuantizeKernel[None]):
    name = "reference.quantize"
    features = frozenset({"static"})

    def plan(self, problem: QuantizeProblem, config: None) -> Plan:
        return Plan((partial(_quantize, problem),))


BACKEND = Backend((ReferenceGemm(), ReferenceQuantize()))
