"""`moe`: route, quantize, a grouped GEMM that gathers and gates, quantize, a grouped GEMM, and combine."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from narrowgemm_formats import Format, ceil_div

from .._dispatch.program import Program
from .._dispatch.select import best_offer
from .._tensor.dtypes import FLOATS, check_device, check_tensor
from .._tensor.experts import Experts
from .._tensor.qtensor import QTensor, in_layout
from ..backend.operands import Operand, View, dense_operand
from ..backend.problems import (
    CombineProblem,
    Epilogue,
    GemmProblem,
    Prologue,
    QuantizeProblem,
    RouteProblem,
    Slots,
    TileScheduler,
)
from . import arguments
from .arguments import options_of, parts_of
from .autograd import overwritten, recorded, without_gradient
from .gemm import canonical, is_canonical
from .library import Op, Options, Result, Results
from .matrices import fold, fold_bias, fold_operand, operand_tensors
from .quantize import add_quantizer

_MOST_SLOTS = 1 << 30  # kernels count rows in 32 bits
_EXPERTS_TO_A_SLOT = 4  # with this many, so few slots share an expert that a sort costs more than it saves


class _Named(NamedTuple):
    """An operand, and the program's tensor for each of its parts."""

    operand: Operand
    tensors: list[str]


class MoeCall(NamedTuple):
    """With no `weights` they have been applied already, and `x` has a row for each slot."""

    x: QTensor | torch.Tensor
    experts: Experts
    ids: torch.Tensor
    weights: torch.Tensor | None
    expert_map: torch.Tensor | None = None
    out: torch.Tensor | None = None
    fast_accum: bool = False
    batch_invariant: bool = False

    def run(self) -> Results:
        x, experts, ids, weights, expert_map, out, fast_accum, batch_invariant = self
        first, second, activations = experts.gate_up, experts.down, experts.activations
        tensors = (
            *(*parts_of(x), *parts_of(first), *parts_of(second), experts.gate_up_bias, experts.down_bias),
            *(*(experts.input_scales or (None, None)), ids, weights, expert_map),
        )
        options = (
            *(*options_of(x), *options_of(first), *options_of(second), *arguments.gate_options(experts.gate)),
            *(activations.name if isinstance(activations, Format) else None, first.hadamard, second.hadamard),
            *(bool(fast_accum), bool(batch_invariant)),
        )
        return MOE(tensors, options) if out is None else MOE_OUT((*tensors, out), options)

    @staticmethod
    def parse(tensors: Any, options: Options) -> "MoeCall":
        x, first, second = (
            arguments.operand_from(tensors[4 * i : 4 * i + 4], options[3 * i : 3 * i + 3]) for i in range(3)
        )
        first_bias, second_bias, first_scale, second_scale, ids, weights, expert_map = tensors[12:19]
        out = tensors[19] if len(tensors) > 19 else None
        format, first_hadamard, second_hadamard, fast_accum, batch_invariant = options[14:]
        gate = arguments.gate_from(options[9:14])
        assert gate is not None
        experts = Experts(
            replace(first, hadamard=first_hadamard),
            replace(second, hadamard=second_hadamard),
            x.dtype if format is None else Format.of(format),
            gate,
            first_bias,
            second_bias,
            input_scales=None if first_scale is None else (first_scale, second_scale),
        )
        return MoeCall(x, experts, ids, weights, expert_map, out, fast_accum, batch_invariant)

    def check(self) -> dict[str, Result]:
        result = self.result()
        return {"out": result} if self.out is None else {}

    def result(self) -> Result:
        x, ids, weights, out, hidden = self.x, self.ids, self.weights, self.out, self.experts.gate_up.shape[-1]
        named = {"x": parts_of(x)[0], "ids": ids, "weights": weights, "expert_map": self.expert_map, "out": out}
        for name, tensor in named.items():
            if tensor is not None:
                check_device(name, tensor, "the experts", self.experts.device)
        arguments.check_stacks(self.experts.gate_up, self.experts.down)
        if len(x.shape) != 2 or x.shape[1] != hidden:
            raise ValueError(f"x has shape {list(x.shape)}; use [T, {hidden}]")
        if ids.ndim != 2 or x.shape[0] != (ids.numel() if weights is None else ids.shape[0]):
            raise ValueError(f"ids has shape {list(ids.shape)}; use [{x.shape[0]}, k], with a row for each token")
        if weights is not None and weights.shape != ids.shape:
            raise ValueError(f"weights has shape {list(weights.shape)}; use that of ids, {list(ids.shape)}")
        if self.expert_map is not None and self.expert_map.ndim != 1:
            raise ValueError(f"expert_map has shape {list(self.expert_map.shape)}; use one entry for each global id")
        shape = (ids.shape[0], hidden)
        dtype = x.dtype if isinstance(x, torch.Tensor) else torch.bfloat16 if out is None else out.dtype
        if out is not None and tuple(out.shape) != shape:
            raise ValueError(f"out has shape {list(out.shape)}; use {list(shape)}")
        if out is not None and out.dtype != dtype:
            raise TypeError(f"out is {out.dtype}; use the type of x, {dtype}")
        return Result(shape, dtype)

    def describe(self, program: Program) -> None:
        experts, x = self.experts, self.x
        if self.ids.numel() >= _MOST_SLOTS:
            raise ValueError(f"ids has {self.ids.numel()} slots; use fewer than {_MOST_SLOTS}")
        if 0 in (self.ids.numel(), *experts.down.shape[:2]) or (
            self.expert_map is not None and not len(self.expert_map)
        ):
            program.detour = _zeros
            return
        if experts.down.shape[2] == 0:
            raise ValueError("the experts have an I of 0; use experts that have weights")
        strided = self.batch_invariant and not all(map(is_canonical, parts_of(x)))
        if strided or (isinstance(x, QTensor) and x.layout != "plain"):
            program.detour = lambda call: with_plain_rows(call).run()
            return
        _Layer(self, program).add_steps()
        products = [step for step in program.steps if step.given.is_product]
        if any(step.converts for step in products):
            program.detour = partial(_with_weights_in, *(step.choice.problem.w.layout for step in products))


class _Layer:
    """The steps of one call."""

    def __init__(self, call: MoeCall, program: Program) -> None:
        self.call, self.program, self.target = call, program, program.settings.target_for(program.device)
        self.shape, self.dtype = call.result()
        self.count, self.hidden, self.inner = call.experts.down.shape
        self.rows, expert_map = call.ids.numel(), call.expert_map
        ids = View.of(call.ids.view(-1), ())
        self.slots = Slots(ids, None if expert_map is None else View.of(expert_map, ()), self.rows // call.x.shape[0])
        self.routing = {"ids": "ids"} | ({} if expert_map is None else {"expert_map": "expert_map"})
        self.all_experts = self.count if expert_map is None else max(len(expert_map), self.count)

    def add_steps(self) -> None:
        call, program, experts = self.call, self.program, self.call.experts
        gated, outputs = self._temporary("gated", self.inner), self._temporary("outputs", self.hidden)
        x = fold_operand(call.x, None if isinstance(call.x, torch.Tensor) else ())
        tokens = _Named(x, list(operand_tensors("x", "x", x)))
        first_input = tokens if x.format else self._to_quantize(tokens, "first_scale")
        second_input = self._to_quantize(gated, "second_scale")
        first = self._product(first_input, experts.gate_up, experts.gate_up_bias, gated, gate=True)
        second = self._product(second_input, experts.down, experts.down_bias, outputs, gate=False)
        by_slot = self._unsorted(first, self.slots.per_row), self._unsorted(second, 1)
        sorts = not self._spares_the_sort((first, second), by_slot)

        self._add_quantizer(tokens, first_input, experts.gate_up.hadamard)
        if sorts:
            sizes = {"offsets": self.count, "gather": self.rows, "positions": self.rows}
            program.temporaries |= {name: View.dense(torch.int32, (size,), ()) for name, size in sizes.items()}
            program.add(RouteProblem(self.target, self.slots, self.count), self.routing, {name: name for name in sizes})
        else:
            first, second = by_slot
        self._add_product(first, first_input, "gate_up", gated)
        self._add_quantizer(gated, second_input, experts.down.hadamard)
        self._add_product(second, second_input, "down", outputs)
        self._add_combine(sorts)

    def _temporary(self, name: str, columns: int) -> _Named:
        self.program.temporaries[name] = view = View.dense(self.dtype, (1, self.rows, columns))
        return _Named(Operand(view), [name])

    def _to_quantize(self, floats: _Named, static: str) -> _Named:
        """Where `floats` go before a GEMM reads them. `static` names the static scale, if there is one."""
        format = self.call.experts.activations
        if not isinstance(format, Format):
            return floats
        operand, names = dense_operand(format, floats.operand.data.shape), []
        for part, view in operand.parts.items():
            given = part == ("global_scale" if format.global_scale else "scale") and self.call.experts.input_scales
            names.append(static if given else f"{floats.tensors[0]}_quantized_{part}")
            if given:
                scale = self.call.experts.input_scales[static == "second_scale"]  # type: ignore[index]
                operand = operand._replace(**{part: fold(scale, None, (0, 1, 2))})  # type: ignore[arg-type]
            else:
                self.program.temporaries[names[-1]] = view
        return _Named(operand, names)

    def _add_quantizer(self, floats: _Named, quantized: _Named, hadamard: int | None) -> None:
        if quantized is floats:
            return
        out, format = quantized.operand, quantized.operand.format
        assert format is not None
        rule, static = format.scale_rule(None), format.per_tensor
        problem = QuantizeProblem(
            self.target, floats.operand.data, format, out, rule, static, Prologue(hadamard=hadamard)
        )
        add_quantizer(
            self.program, problem, x=floats.tensors[0], **dict(zip(out.parts, quantized.tensors, strict=True))
        )

    def _product(self, a: _Named, w: QTensor, bias: torch.Tensor | None, out: _Named, *, gate: bool) -> GemmProblem:
        """On sorted slots. The first GEMM is the one that gathers and gates."""
        scheduler = TileScheduler(
            offsets=View.dense(torch.int32, (self.count,), ()),
            gather=View.dense(torch.int32, (self.rows,), ()) if gate else None,
            typical_rows=ceil_div(self.rows, self.all_experts),
        )
        return GemmProblem(
            self.target,
            *(self.count, self.rows, w.shape[1], w.shape[2]),
            a=a.operand,
            w=fold_operand(w, w.shape[:1]),
            out=out.operand.data,
            epilogue=Epilogue(fold_bias(bias, w.shape[:1]), gate=self.call.experts.gate if gate else None),
            scheduler=scheduler,
            fast_accum=self.call.fast_accum,
            batch_invariant=self.call.batch_invariant,
        )

    def _unsorted(self, problem: GemmProblem, per_row: int) -> GemmProblem:
        return replace(problem, scheduler=TileScheduler(slots=self.slots._replace(per_row=per_row), typical_rows=1))

    def _spares_the_sort(self, in_order: tuple[GemmProblem, ...], by_slot: tuple[GemmProblem, ...]) -> bool:
        """Whether the slots are few, and the kernels that would take them sorted take them as they are."""
        few = self.shape[0] == 1 or _EXPERTS_TO_A_SLOT * self.rows <= self.all_experts
        if not few or self.call.batch_invariant:
            return False
        best = [best_offer(problem, self.program.settings) for problem in (*in_order, *by_slot)]
        kernels = [offer and offer.kernel for offer in best]
        return None not in kernels and kernels[:2] == kernels[2:]

    def _add_product(self, problem: GemmProblem, a: _Named, w: str, out: _Named) -> None:
        reads = dict(zip(operand_tensors("a", "a", a.operand), a.tensors, strict=True))
        reads |= operand_tensors("w", w, problem.w) | ({"bias": f"{w}_bias"} if problem.epilogue.bias else {})
        reads |= {name: name for name in ("offsets", "gather") if name in problem.features}
        self.program.add(problem, reads | (self.routing if problem.scheduler.slots else {}), {"out": out.tensors[0]})

    def _add_combine(self, sorts: bool) -> None:
        weights, out = self.call.weights, self.call.out
        problem = CombineProblem(
            self.target,
            y=View.dense(self.dtype, (self.rows, self.hidden), ()),
            weights=None if weights is None else View.of(weights, ()),
            out=View.dense(self.dtype, self.shape, ()) if out is None else View.of(out, ()),
            slots=self.slots._replace(per_row=self.call.ids.shape[1]),
            experts=self.count,
            sorted=sorts,
        )
        reads = {"y": "outputs"} | ({} if weights is None else {"weights": "weights"}) | self.routing
        self.program.add(problem, reads | ({"positions": "positions"} if sorts else {}), {"out": "out"})


def _zeros(call: MoeCall) -> Results:
    if call.out is not None:
        call.out.zero_()
        return ()
    shape, dtype = call.result()
    return (call.ids.new_zeros(shape, dtype=dtype),)


def with_plain_rows(call: MoeCall) -> MoeCall:
    return call._replace(x=call.x.plain().map(canonical) if isinstance(call.x, QTensor) else canonical(call.x))


def _with_weights_in(first: str, second: str, call: MoeCall) -> Results:
    gate_up, down = in_layout(call.experts.gate_up, first), in_layout(call.experts.down, second)
    return call._replace(experts=replace(call.experts, gate_up=gate_up, down=down)).run()


_OPERANDS = ("x", "gate_up", "down")
_TENSORS = (
    *(name for operand in _OPERANDS for name in arguments.part_names(operand)),
    *("gate_up_bias", "down_bias", "first_scale", "second_scale", "ids", "weights", "expert_map"),
)
_OPTIONS = (
    f"{', '.join(map(arguments.operand_schema, _OPERANDS))}, {arguments.GATE_SCHEMA}, "
    "str? activations, int? gate_up_hadamard, int? down_hadamard, bool fast_accum, bool batch_invariant"
)
MOE = Op("moe", _TENSORS, _OPTIONS, MoeCall.parse, results=1)
MOE_OUT = Op("moe_out", (*_TENSORS, "out"), _OPTIONS, MoeCall.parse, results=0, overwrites=["out"])


def moe_call(
    x: QTensor | torch.Tensor,
    experts: Experts,
    ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    expert_map: torch.Tensor | None = None,
    weight_input: bool = False,
    out: torch.Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> MoeCall:
    """The record of `moe`'s arguments, whose types have been checked."""
    if not isinstance(experts, Experts):
        raise TypeError(f"experts is a {type(experts).__name__}; use the result of prepare_experts")
    if isinstance(x, QTensor):
        if weight_input:
            raise ValueError("weight_input applies the weights before quantizing, but x is quantized; use a float x")
        if not isinstance(experts.activations, Format) or x.format.name != experts.activations.name:
            raise ValueError(
                f"x is {x.format}, but the experts take {experts.activations}; quantize it so, or not at all"
            )
        arguments.check_transforms_agree(x.hadamard, False, experts.gate_up)
    else:
        check_tensor("x, if not a QTensor,", x, FLOATS)
    check_tensor("ids", ids, (torch.int32, torch.int64))
    check_tensor("weights", weights, FLOATS)
    if out is not None:
        check_tensor("out", out, FLOATS)
    expert_map = arguments.checked_index("expert_map", expert_map)
    call = MoeCall(x, experts, ids.contiguous(), weights, expert_map, out, fast_accum, batch_invariant)
    if weight_input and isinstance(x, torch.Tensor):
        call.check()
        weighted = (x.float().unsqueeze(1) * weights.float().unsqueeze(2)).to(x.dtype)
        return call._replace(x=weighted.flatten(0, 1), weights=None)
    return call


def moe(
    x: QTensor | torch.Tensor,
    experts: Experts,
    ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    expert_map: torch.Tensor | None = None,
    weight_input: bool = False,
    out: torch.Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """For each token of `x` (`[T, H]`), the sum over its k slots of `weight * down(gate(gate_up(x)))`.

    `ids` and `weights` are `[T, k]`. A slot whose id names no expert here adds nothing; `expert_map` turns global ids
    into local ones or -1. `weight_input` applies the weights to `x` instead. The result has the type of `x`, or if that
    is quantized, `out`'s or bf16. The last two options are `gemm`'s.
    """
    call = moe_call(
        x, experts, ids, weights, expert_map=expert_map, weight_input=weight_input, out=out,
        fast_accum=fast_accum, batch_invariant=batch_invariant,
    )  # fmt: skip
    results, inputs = call.run(), recorded(x, weights)
    return without_gradient("moe", results[0], inputs) if out is None else overwritten("moe", out, inputs)
