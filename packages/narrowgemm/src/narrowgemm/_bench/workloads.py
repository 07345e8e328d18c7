"""A case's tensors on the device, with all that is needed to run any config on them and check every element."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial

import torch

import narrowgemm_reference as reference
from narrowgemm_formats import Format
from narrowgemm_reference import ACCUMULATORS, MismatchError

from .._dispatch.running import run
from .._dispatch.select import choose
from .._dispatch.settings import current_settings
from .._ops.dequantize import dequantize
from .._ops.gemm import GemmCall
from .._ops.prepare import prepare
from .._ops.quantize import QuantizeCall, quantize
from .._tensor.arrays import copy_into, to_numpy
from .._tensor.dtypes import as_bytes
from .._tensor.qtensor import QTensor, in_layout
from ..backend import Choice, GemmKernel, pin
from .cases import FLOATS, Case, weight_of
from .machine import Machine
from .timing import Call

Tensors = dict[str, torch.Tensor]

_MOST_CALLS = 12
_GRAPH_MICROSECONDS = 600  # long enough that a graph's own launch is lost in it, and too short to heat the card
_HOT_MICROSECONDS = 100
_OPERATIONS_PER_MICROSECOND, _BYTES_PER_MICROSECOND = 1.2e9, 3e6  # rough, and only for sizing graphs
_CHECKED_AT_ONCE = 1 << 25
_DISTINCT_ROWS = 383  # a prime, so that no tile's height hides a misplaced row


def _gaussian(case: Case, rows: int, machine: Machine, seed: int) -> torch.Tensor:
    shape = (case.batch, rows, case.k) if case.batch > 1 else (rows, case.k)
    generator = torch.Generator(machine.device).manual_seed(seed)
    return torch.randn(shape, dtype=torch.bfloat16, device=machine.device, generator=generator)


def _quantized(x: torch.Tensor, format: str) -> QTensor:
    """The emulator is slow, and here it need only run the kernel under test."""
    making: AbstractContextManager[None] = nullcontext() if x.is_cuda else pin("reference.quantize")
    with making:
        return quantize(x, format)


class Workload(ABC):
    """`choice` is what dispatch does with the case, and `nbytes` the least that a call can read and write."""

    case: Case
    choice: Choice
    nbytes: int

    @abstractmethod
    def _tensors(self, copy: int) -> tuple[Tensors, Tensors]:
        """The inputs and outputs of one of the calls that a graph holds."""

    @abstractmethod
    def _compare(self, config: Hashable, outputs: Tensors) -> None: ...

    @property
    def _rough_microseconds(self) -> float:
        operations = 2 * self.case.batch * self.case.m * self.case.n * self.case.k
        return max(operations / _OPERATIONS_PER_MICROSECOND, self.nbytes / _BYTES_PER_MICROSECOND)

    @property
    def count(self) -> int:
        """The calls of one rival: those of its graph, and one to lead in."""
        return 1 + max(1, min(_MOST_CALLS, int(_GRAPH_MICROSECONDS / self._rough_microseconds)))

    @property
    def rest(self) -> float:
        """Seconds for the card to cool between laps."""
        return 4e-6 * self._rough_microseconds if self._rough_microseconds > _HOT_MICROSECONDS else 0.0

    def calls(self, config: Hashable, count: int) -> list[Call]:
        """On distinct cold copies. They allocate nothing, since each graph would keep a pool of its own for that."""
        choice, settings = replace(self.choice, config=config), current_settings()
        tensors = [self._tensors(copy) for copy in range(count)]
        like = next(iter(tensors[0][1].values()))
        scratch = {name: like.new_empty(size, dtype=torch.uint8) for name, size in choice.plan.scratch.items()}
        return [partial(run, choice, inputs, outputs | scratch, settings) for inputs, outputs in tensors]

    def poison(self) -> None:
        for output in self._tensors(0)[1].values():
            output.view(torch.uint8).fill_(0xFF)

    def check(self, config: Hashable) -> None:
        """Raise `MismatchError` unless every element that the first of `calls` wrote is right."""
        self._compare(config, self._tensors(0)[1])

    def checked_calls(self, config: Hashable, count: int) -> list[Call]:
        calls = self.calls(config, count)
        self.poison()
        calls[0]()
        self.check(config)
        return calls


class Weight:
    """What the cases of one weight share."""

    def __init__(self, case: Case, machine: Machine, preshuffle: bool) -> None:
        self.identity, self.floats = weight_of(case), _gaussian(case, case.n, machine, seed=0)
        self.plain = _quantized(self.floats, case.weights)
        activations = FLOATS.get(case.activations, case.activations)
        self.stored = prepare(self.plain, activations=activations) if preshuffle else self.plain
        self._copies: dict[tuple[str, int], QTensor] = {}

    def copy(self, layout: str, index: int) -> QTensor:
        if (layout, index) not in self._copies:
            w = self.copy(layout, 0) if index else in_layout(self.stored, layout)
            self._copies[layout, index] = replace(w, data=w.data.clone(), scale=w.scale.clone()) if index else w
        return self._copies[layout, index]

    @cached_property
    def exact(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Its values and their magnitudes, as [K, N]."""
        values = dequantize(self.plain, torch.float64).mT
        return values, values.abs()


class Gemm(Workload):
    """Activations are already in the kernel's layout, as `quantize` can write them."""

    def __init__(self, case: Case, machine: Machine, weight: Weight) -> None:
        self.case, self.weight = case, weight
        x, dtype = _gaussian(case, case.m, machine, seed=1), FLOATS.get(case.activations)
        self.a = x.to(dtype) if dtype else _quantized(x, case.activations)
        self.out = x.new_empty((*x.shape[:-1], case.n), dtype=dtype)
        self.nbytes = self.a.nbytes + weight.plain.nbytes + self.out.nbytes
        options = {name: name in case.options for name in ("fast_accum", "batch_invariant")}
        settings, call = current_settings(), GemmCall(self.a, weight.stored, out=self.out, **options)  # type: ignore[arg-type]
        self.choice = choose(call.problem(settings), settings)
        a = in_layout(self.a, self.choice.problem.a.layout) if isinstance(self.a, QTensor) else self.a
        self._inputs = {"a": a.data, "a_scale": a.scale} if isinstance(a, QTensor) else {"a": a}
        self._limits: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def _tensors(self, copy: int) -> tuple[Tensors, Tensors]:
        w = self.weight.copy(self.choice.problem.w.layout, copy)
        return self._inputs | {"w": w.data, "w_scale": w.scale}, {"out": self.out}

    def _parts(self, matrices: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.split(matrices, max(1, _CHECKED_AT_ONCE // (self.case.batch * self.case.n)), -2)

    def _limits_for(self, accumulator: str) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The reference's bound, on either side of the exact product, for each part of the output."""
        values = dequantize(self.a, torch.float64) if isinstance(self.a, QTensor) else self.a.double()
        (weight, magnitudes), info = self.weight.exact, torch.finfo(self.out.dtype)
        kept = torch.float32 if self.out.itemsize == 2 else torch.float64
        for rows in self._parts(values):
            exact, error = rows @ weight, (rows.abs() @ magnitudes).mul_(ACCUMULATORS[accumulator])
            bound = error.add_(exact.abs().add_(error).clamp_(min=info.tiny), alpha=info.eps / 2)
            yield (exact - bound).to(kept), (exact + bound).to(kept)

    def _compare(self, config: Hashable, outputs: Tensors) -> None:
        assert isinstance(self.choice.kernel, GemmKernel)
        accumulator = self.choice.kernel.accumulator(self.choice.problem, config)
        if accumulator not in self._limits:
            self._limits[accumulator] = list(self._limits_for(accumulator))
        for actual, (low, high) in zip(self._parts(outputs["out"]), self._limits[accumulator], strict=True):
            right = (actual >= low) & (actual <= high)
            if not right.all():
                found, least, most = (float(tensor[~right][0]) for tensor in (actual, low, high))
                raise MismatchError(
                    f"at least {int((~right).sum())} of {self.out.numel()} elements are out of bounds; "
                    f"one is {found:.6g} and should be from {least:.6g} to {most:.6g}"
                )


class Quantize(Workload):
    """Rows repeat where their scales allow it, so that the numpy reference need only encode a few."""

    def __init__(self, case: Case, machine: Machine) -> None:
        self.case, self.format = case, Format.of(case.activations)
        distinct = min(case.m, _DISTINCT_ROWS) if self.format.block[0] in (1, None) else case.m
        self._distinct = _gaussian(case, distinct, machine, seed=1)
        self._order = torch.arange(case.m, device=machine.device) % distinct
        x = self._distinct.index_select(-2, self._order)
        q, settings = QuantizeCall(x, self.format).unwritten(x.device), current_settings()
        self._copies, self.nbytes = [(x, q)], x.nbytes + q.nbytes
        self.choice = choose(QuantizeCall(x, self.format, self.format.scale_rule(None)).problem(settings), settings)

    def x(self, copy: int) -> torch.Tensor:
        return self._tensors(copy)[0]["x"]

    def _tensors(self, copy: int) -> tuple[Tensors, Tensors]:
        while len(self._copies) <= copy:
            x = self._copies[0][0].clone()
            self._copies.append((x, QuantizeCall(x, self.format).unwritten(x.device)))
        x, q = self._copies[copy]
        return {"x": x}, {"data": q.data, "scale": q.scale}

    @cached_property
    def _expected(self) -> Tensors:
        exact = reference.quantize(to_numpy(self._distinct), self.format)
        q = QuantizeCall(self._distinct, self.format).unwritten("cpu")
        copy_into(q.data, exact.data)
        copy_into(q.scale, exact.scale)
        data, scale = (as_bytes(part).to(self._order.device) for part in (q.data, q.scale))
        scale = scale.index_select(-2, self._order) if self.format.block[0] == 1 else scale
        return {"data": data.index_select(-2, self._order), "scale": scale}

    def _compare(self, config: Hashable, outputs: Tensors) -> None:
        for name, expected in self._expected.items():
            if wrong := int((as_bytes(outputs[name]) != expected).sum()):
                raise MismatchError(f"{wrong} of {expected.numel()} entries of {name} differ from the reference's")


class Workloads:
    """Makes each case's workload, and keeps the last weight for the next case."""

    def __init__(self, machine: Machine, preshuffle: bool = True) -> None:
        self._machine, self._preshuffle = machine, preshuffle
        self._weight: Weight | None = None

    def of(self, case: Case) -> Workload:
        needed = case.batch * (24 * case.n * case.k + 12 * case.m * case.k + 10 * case.m * case.n)
        if needed > self._machine.memory:
            raise ValueError(f"it needs about {needed / 1e9:.0f} GB, and there are {self._machine.memory / 1e9:.0f}")
        if not case.weights:
            return Quantize(case, self._machine)
        if self._weight is None or self._weight.identity != weight_of(case):
            self._weight = None
            self._weight = Weight(case, self._machine, self._preshuffle)
        return Gemm(case, self._machine, self._weight)
