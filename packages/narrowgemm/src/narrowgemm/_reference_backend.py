"""The numpy reference as a back end, so that every call works on CPU tensors."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import narrowgemm_reference as reference

from ._tensor.arrays import NUMPY_TYPES, copy_into, to_numpy
from .backend import (
    Backend,
    CombineKernel,
    CombineProblem,
    GemmKernel,
    GemmProblem,
    Operand,
    Plan,
    QuantizeKernel,
    QuantizeProblem,
    RouteKernel,
    RouteProblem,
    Slots,
    Tensors,
    View,
)


def _viewed(tensors: Tensors, name: str, view: View) -> torch.Tensor:
    return tensors[name].detach().as_strided(view.shape, view.strides)


def _read(tensors: Tensors, name: str, view: View | None) -> Any:
    return None if view is None else to_numpy(_viewed(tensors, name, view))


def _write(tensors: Tensors, name: str, view: View, values: NDArray[Any]) -> None:
    """Floats are rounded to the tensor's type."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(NUMPY_TYPES[view.dtype]) if values.dtype in (np.float32, np.float64) else values
    copy_into(_viewed(tensors, name, view), rounded)


def _scales(tensors: Tensors, prefix: str, operand: Operand, *parts: str) -> dict[str, Any]:
    """Those of the parts that the operand has. One value that serves every matrix has the shape [1]."""
    assert operand.format is not None
    arrays = {part: _read(tensors, prefix + part, view) for part, view in operand.parts.items() if part in parts}
    shared = parts if operand.format.per_tensor else ("global_scale",)
    return {part: array.reshape(1) if part in shared and array.size == 1 else array for part, array in arrays.items()}


def _operand(tensors: Tensors, name: str, operand: Operand) -> Any:
    data = _read(tensors, name, operand.data)
    if operand.format is None:
        return data
    scales = _scales(tensors, f"{name}_", operand, "scale", "zero_point", "global_scale")
    return reference.Quantized(np.ascontiguousarray(data), format=operand.format, **scales)


def _routing(tensors: Tensors, slots: Slots, experts: int) -> reference.Routing:
    ids, expert_map = _read(tensors, "ids", slots.ids), _read(tensors, "expert_map", slots.expert_map)
    return reference.route(ids, experts, expert_map=expert_map, per_row=slots.per_row)


class _Reference:
    backend = "reference"
    rank = -1

    def rejects(self, problem: object) -> str | None:
        return None

    def configs(self, problem: object) -> Sequence[None]:
        return [None]

    def plan(self, problem: object, config: None) -> Plan:
        return Plan((partial(self._compute, problem),))

    @abstractmethod
    def _compute(self, problem: Any, tensors: Tensors) -> None: ...


class ReferenceGemm(_Reference, GemmKernel[None]):
    name = "reference.gemm"
    features = frozenset(
        (
            *("bias", "activation", "gate", "fast_accum", "batch_invariant"),
            *("offsets", "zero_rest", "gather", "counts", "w_zero_point", "a_global_scale", "w_global_scale"),
        )
    )

    def accumulator(self, problem: GemmProblem, config: None) -> str:
        return "float64"

    def _compute(self, problem: GemmProblem, tensors: Tensors) -> None:
        a, w, epilogue = _operand(tensors, "a", problem.a), _operand(tensors, "w", problem.w), problem.epilogue
        rows = {
            name: _read(tensors, name, getattr(problem.scheduler, name)) for name in ("offsets", "gather", "counts")
        }
        if problem.out.dtype == torch.int32:
            _write(tensors, "out", problem.out, reference.integer_gemm(a, w, **rows))
            return
        y = reference.gemm(
            a,
            w,
            bias=_read(tensors, "bias", epilogue.bias),
            activation=epilogue.activation,
            gate=epilogue.gate,
            out_dtype=NUMPY_TYPES[problem.out.dtype],
            batch_invariant=problem.batch_invariant,
            **rows,
        )
        _write(tensors, "out", problem.out, y)


class ReferenceQuantize(_Reference, QuantizeKernel[None]):
    name = "reference.quantize"
    features = frozenset(
        (
            *("static", "out_zero_point", "out_global_scale"),
            *("residual", "norm", "norm_weight", "norm_bias", "gate", "multiplier", "hadamard"),
        )
    )

    def _compute(self, problem: QuantizeProblem, tensors: Tensors) -> None:
        x, prologue, out = _read(tensors, "x", problem.x), problem.prologue, problem.out
        given = {name: _read(tensors, name, view) for name, view in vars(prologue).items() if isinstance(view, View)}
        if prologue.norm:
            given |= {"norm": prologue.norm.kind, "eps": prologue.norm.eps}
        if given or prologue.gate or prologue.hadamard:
            fused = reference.prologue(x, gate=prologue.gate, hadamard=prologue.hadamard, **given)
            x = fused.value
            if prologue.residual and fused.residual is not None:
                _write(tensors, "residual", prologue.residual, fused.residual)
        static = _scales(tensors, "", out, "global_scale", *["scale"] * problem.static)
        q = reference.quantize(x, problem.format, rounding=problem.rounding, **static)
        for part, view in out.parts.items():
            if part not in static:
                copy_into(_viewed(tensors, part, view), getattr(q, part))


class ReferenceRoute(_Reference, RouteKernel[None]):
    name = "reference.route"

    def _compute(self, problem: RouteProblem, tensors: Tensors) -> None:
        for name, values in _routing(tensors, problem.slots, problem.experts)._asdict().items():
            copy_into(tensors[name], values)


class ReferenceCombine(_Reference, CombineKernel[None]):
    name = "reference.combine"

    def _compute(self, problem: CombineProblem, tensors: Tensors) -> None:
        if problem.sorted:
            positions = to_numpy(tensors["positions"])
        else:
            places = _routing(tensors, problem.slots, problem.experts).positions
            positions = np.where(places >= 0, np.arange(len(places)), -1)
        y, weights = _read(tensors, "y", problem.y), _read(tensors, "weights", problem.weights)
        _write(tensors, "out", problem.out, reference.combine(y, positions.reshape(problem.out.shape[0], -1), weights))


BACKEND = Backend((ReferenceGemm(), ReferenceQuantize(), ReferenceRoute(), ReferenceCombine()))
