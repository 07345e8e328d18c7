"""One GEMM: dense, batched, grouped or masked, with or without a gate."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

import narrowgemm as ng
import narrowgemm_reference as reference

from ..._dispatch.select import choose
from ..._dispatch.settings import current_settings
from ..._ops.gemm import gemm_call
from ..._tensor.arrays import NUMPY_TYPES
from ..._tensor.qtensor import in_layout
from ...backend import Choice
from ..cases import FLOATS, Case
from ..checks import Operand, exact_operand, gaussian_operand, values_of
from ..experts import DISTINCT, GATE, LayerShape, repeated, routings
from ..machine import Machine
from ..timing import Call, rotated_bytes
from .base import Tensors, Workload

_CHECKED_AT_ONCE = 1 << 25
_MOST_KEPT = 1 << 28  # outputs whose expected values are kept for the next config


@dataclass(frozen=True)
class _Repeating:
    """A stack of matrices, for the reference to index."""

    distinct: torch.Tensor
    shape: tuple[int, ...]

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.distinct[index % len(self.distinct)]


def _exact_like(operand: Operand, seed: int) -> Operand:
    if isinstance(operand, torch.Tensor):
        return exact_operand(operand.dtype, operand.shape, operand.device, seed)
    exact = exact_operand(operand.format, operand.shape, operand.device, seed)
    assert isinstance(exact, ng.QTensor)
    return exact if operand.global_scale is None else replace(exact, global_scale=torch.ones_like(operand.global_scale))


class Weight:
    """What the cases of one weight share. With `experts`, `plain` holds only the matrices that the stack repeats."""

    def __init__(self, plain: ng.QTensor, experts: int = 0, stored: ng.QTensor | None = None) -> None:
        self.plain, self.experts = plain, experts
        self.stored = stored or (plain.map(lambda part: repeated(part, experts)) if experts else plain)
        self._copies: dict[tuple[str, int], ng.QTensor] = {}

    @staticmethod
    def of(case: Case, machine: Machine, preshuffle: bool) -> "Weight":
        leading = [min(case.experts, DISTINCT)] if case.experts else [case.batch] * (case.batch > 1)
        plain = gaussian_operand(case.weights, (*leading, case.n, case.k), machine.device, seed=0)
        assert isinstance(plain, ng.QTensor)
        weight, gate = Weight(plain, case.experts), GATE if "gate" in case.options else None
        if preshuffle:
            activations = FLOATS.get(case.activations, case.activations)
            weight.stored = ng.prepare(weight.stored, activations=activations, gate=gate, grouped=case.experts > 0)
        return weight

    def copy(self, layout: str, index: int) -> ng.QTensor:
        """A stack that is far larger than the cache needs no copies."""
        index *= not self.experts or self.stored.nbytes < rotated_bytes()
        if (layout, index) not in self._copies:
            self._copies[layout, index] = (
                self.copy(layout, 0).map(torch.clone) if index else in_layout(self.stored, layout)
            )
        return self._copies[layout, index]

    @cached_property
    def values(self) -> Any:
        values = values_of(self.plain, torch.float64)
        return _Repeating(values, tuple(self.stored.shape)) if self.experts else values

    @cached_property
    def exact(self) -> "Weight":
        plain = _exact_like(self.plain, seed=0)
        assert isinstance(plain, ng.QTensor)
        return Weight(plain, self.experts)


def _named(name: str, operand: Operand) -> Tensors:
    if isinstance(operand, torch.Tensor):
        return {name: operand}
    return {name if part == "data" else f"{name}_{part}": tensor for part, tensor in operand.parts.items()}


def _sorted(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The slots in order of expert, and where each expert's end."""
    slots = ids.flatten()
    return slots.argsort(stable=True).int(), slots.bincount(minlength=experts).cumsum(0).int()


class Gemm(Workload):
    """Activations are already in the kernel's layout, as `quantize` can write them.

    A grouped one takes the routings in `ids` in turn. Each has an expert for every row of `out`.
    """

    def __init__(
        self,
        case: Case,
        choice: Choice,
        a: Operand,
        weight: Weight,
        out: torch.Tensor,
        ids: Sequence[torch.Tensor] = (),
    ) -> None:
        self.case, self.choice, self.a, self.weight, self.out, self._ids = case, choice, a, weight, out, ids
        problem, hit = choice.problem, len(ids[0].unique()) / weight.experts if ids else 1
        self.nbytes = a.nbytes + int(hit * weight.stored.nbytes) + out.nbytes
        self.operations = 2 * problem.m * problem.n * problem.k * (1 if ids else problem.batch)
        self._inputs = _named("a", in_layout(a, problem.a.layout) if isinstance(a, ng.QTensor) else a)
        self._kept: dict[str, list[reference.Expected]] = {}

    def _indices(self, copy: int) -> Tensors:
        scheduler = self.choice.problem.scheduler
        if scheduler.counts:
            return {"counts": self.out.new_full(self.out.shape[:1], self.out.shape[1], dtype=torch.int32)}
        if not self._ids:
            return {}
        ids = self._ids[copy % len(self._ids)]
        order, offsets = _sorted(ids, self.weight.experts)
        gather = {"gather": order // (len(order) // self.a.shape[0])} if scheduler.gather else {}
        return {"ids": ids} if scheduler.slots else {"offsets": offsets} | gather

    def tensors(self, copy: int) -> tuple[Tensors, Tensors]:
        w = self.weight.copy(self.choice.problem.w.layout, copy)
        out = self._unchecked if self._ids and copy % len(self._ids) else self.out
        return self._inputs | _named("w", w) | self._indices(copy), {"out": out}

    @cached_property
    def _unchecked(self) -> torch.Tensor:
        """The output of every routing but the first, since each has its own result."""
        return torch.empty_like(self.out)

    def _parts(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        """Of the output, or the activations that give it, few enough at a time to check in float64."""
        if self.weight.experts:
            return [rows] if self._ids else rows.unbind()
        return torch.split(rows, max(1, _CHECKED_AT_ONCE // (self.case.batch * self.case.n)), -2)

    def _expected(self, accumulator: str) -> Iterator[reference.Expected]:
        problem, values, weight = self.choice.problem, values_of(self.a, torch.float64), self.weight.values
        options = {"gate": problem.epilogue.gate, "out_dtype": NUMPY_TYPES[self.out.dtype], "accumulator": accumulator}
        if self._ids:
            order, options["offsets"] = _sorted(self._ids[0], self.weight.experts)
            if problem.scheduler.gather or problem.scheduler.slots:
                values = values[order // (len(order) // len(values))]
        for index, rows in enumerate(self._parts(values)):
            yield reference.expect(rows, weight[index] if problem.scheduler.counts else weight, **options)

    def _check(self, accumulator: str) -> None:
        if accumulator not in self._kept and self.out.numel() <= _MOST_KEPT:
            self._kept[accumulator] = list(self._expected(accumulator))
        by_slot = self.choice.problem.scheduler.slots
        out = self.out[_sorted(self._ids[0], self.weight.experts)[0]] if by_slot else self.out
        for actual, expected in zip(
            self._parts(out), self._kept.get(accumulator) or self._expected(accumulator), strict=True
        ):
            expected.check(actual)

    def check(self, config: Hashable) -> None:
        self._check(self.choice.kernel.accumulator(self.choice.problem, config))

    @cached_property
    def _exact(self) -> "Gemm":
        return Gemm(self.case, self.choice, _exact_like(self.a, seed=1), self.weight.exact, self.out, self._ids)

    def checked_calls(self, config: Hashable, count: int) -> list[Call]:
        """The config also runs on small integers, where no accumulator may err."""
        calls = super().checked_calls(config, count)
        self.poison()
        self._exact.calls(config, 1)[0]()
        self._exact._check("float64")
        calls[0]()
        return calls


def gemm_of(case: Case, weight: Weight) -> Gemm:
    """A masked one has M rows for every expert. A grouped one deals M rows among them at random."""
    device, masked, gated = weight.plain.device, "masked" in case.options, "gate" in case.options
    rows = (*([case.experts] if masked else [case.batch] * (case.batch > 1)), case.m)
    a = gaussian_operand(FLOATS.get(case.activations, case.activations), (*rows, case.k), device, seed=1)
    out = torch.empty(
        *rows, case.n // 2 if gated else case.n, dtype=FLOATS.get(case.activations, torch.bfloat16), device=device
    )
    options: dict[str, Any] = {name: name in case.options for name in ("fast_accum", "batch_invariant")}
    ids = []
    if case.experts:
        options["counts" if masked else "offsets"] = torch.zeros(case.experts, dtype=torch.int32, device=device)
        shape = LayerShape(case.experts, 1, case.k, case.n)
        ids = [] if masked else [routing.ids for routing in routings(shape, case.m, 13, device)]
    call, settings = gemm_call(a, weight.stored, gate=GATE if gated else None, out=out, **options), current_settings()
    return Gemm(case, choose(call.problem(settings), settings), a, weight, out, ids)
