"""The launches of a GEMM: copies of what the main loop cannot read in place, the product, and a split K's reduction."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from narrowgemm.backend import GemmProblem, Operand, Plan, View
from narrowgemm_formats import ceil_div
from narrowgemm_triton.device.format_constants import bits_of
from narrowgemm_triton.device.slots import routing as slot_routing
from narrowgemm_triton.launcher import Launch, Pointer

from .epilogue import Output
from .gemm_kernel import Matrices, gemm, reduce_splits
from .limits import CHUNK, LANES, LONGEST_OFFSET, OPTIONS, WORD, within_reach
from .realign import realign
from .scheduler import Routing, Schedule
from .tiles import Config, split_length
from .traits import OperandTraits, gate_halves, traits_of

_COPY_BYTES = 4096  # for one workgroup, at the most
_REDUCED_PER_LANE = 4


def _pointer(name: str, view: View | None) -> Pointer | None:
    return Pointer(name, view.dtype) if view else None


def _span_once_aligned(view: View) -> int:
    """A bound on the bytes of a matrix, or of a copy of it with aligned rows."""
    _, rows, columns = view.shape
    return max(view.span_bytes, rows * (columns * view.dtype.itemsize + CHUNK))


class _Operands:
    """The operands as the kernel takes them, and the copies that must come first."""

    def __init__(self, problem: GemmProblem) -> None:
        self.launches: list[Launch] = []
        self.scratch: dict[str, int] = {}
        self._problem = problem
        self._per_lane = problem.target.name == "gfx950"  # each lane has its own address, where TDM takes whole rows
        # A gathered row is addressed from the matrix's start, and its scales follow it.
        near = all(_span_once_aligned(view) < LONGEST_OFFSET for view in problem.a.parts.values())
        self.gathers_first = problem.scheduler.gather is not None and not (self._per_lane and near)

    def _copied(self, name: str, view: View, alignment: int, of_rows: bool) -> tuple[str, View]:
        """`of_rows` says that the view has a row for each row of the activations."""
        scheduler, (batch, source_rows, columns), size = self._problem.scheduler, view.shape, view.dtype.itemsize
        gather = _pointer("gather", scheduler.gather) if of_rows and self.gathers_first else None
        counts = _pointer("counts", scheduler.counts) if of_rows and batch == self._problem.batch else None
        rows, pitch = self._problem.m if gather else source_rows, columns + -columns % (alignment // size)
        copy, bits = f"{name}_realigned", bits_of(view)
        block = min(1 << (pitch - 1).bit_length(), _COPY_BYTES // size)
        self.scratch[copy] = batch * rows * pitch * size
        source = Pointer(name, bits), *view.strides, source_rows, gather, counts
        arguments = (*source, Pointer(copy, bits), rows, columns, pitch, block, view.strides[2] == 1)
        options = {"num_warps": ceil_div(block * size, CHUNK * 64), **OPTIONS}
        self.launches.append(Launch(realign, (batch * rows * ceil_div(pitch, block),), arguments, options))
        return copy, View.dense(view.dtype, (batch, rows, pitch))

    def _scales(self, name: str, operand: Operand, traits: OperandTraits) -> tuple[Pointer | None, tuple[int, ...]]:
        view = operand.scale
        if view is None or operand.format is None:
            return None, (0, 0, 0)
        of_rows = traits.index == 0 and operand.format.block[0] == 1 and traits.scale_order == "plain"
        moves = of_rows and self.gathers_first
        if not traits.streams_scales:
            name, view = self._copied(name, view, view.dtype.itemsize, of_rows) if moves else (name, view)
            return Pointer(name, bits_of(view)), (*view.strides[:2], 0)
        if traits.scale_order == "by column":
            return Pointer(name, bits_of(view)), (view.strides[0], 0, view.strides[2] // WORD)
        per_word = WORD // view.dtype.itemsize
        whole_words = all(count % per_word == 0 for count in (*view.strides[:2], view.shape[2]))
        in_order = traits.scale_order == "by group" or not self._per_lane or per_word > 1
        in_words = whole_words and (view.aligned or per_word == 1) and (view.strides[2] == 1 or not in_order)
        if moves or not (in_words and within_reach(view)):
            name, view = self._copied(name, view, WORD, of_rows)  # a tiled layout has whole words, and keeps its order
        if traits.scale_order == "by group":
            return Pointer(name, bits_of(view)), (view.strides[0], 1, view.shape[1])
        return Pointer(name, bits_of(view)), (view.strides[0], view.strides[1] // per_word, view.strides[2])

    def matrices(self, name: str, operand: Operand, traits: OperandTraits) -> Matrices:
        scales, view = self._scales(f"{name}_scale", operand, traits), operand.data
        if not (view.rows_aligned and within_reach(view)) or (traits.index == 0 and self.gathers_first):
            name, view = self._copied(name, view, CHUNK, traits.index == 0)
        strides = tuple(stride * view.dtype.itemsize for stride in view.strides[:2])
        return Matrices(Pointer(name, bits_of(view)), strides, *scales)


def _schedule(problem: GemmProblem, tile_m: int, gathers: bool) -> tuple[Schedule, Routing, int]:
    """Also gives the most rows of tiles that there can be."""
    scheduler, lanes = problem.scheduler, LANES[str(problem.target.name)]
    matrices, slots = problem.batch, scheduler.slots
    down = problem.batch * ceil_div(problem.m, tile_m)
    if slots:
        routing = Routing(slots=slot_routing(slots, matrices), slots_per_row=slots.per_row)
        return Schedule("slots", 0, False, lanes), routing, problem.m
    kind, table = ("offsets", scheduler.offsets) if scheduler.offsets else ("counts", scheduler.counts)
    if table is None:
        return Schedule("dense", 0, False, lanes), Routing(), down
    groups = matrices + scheduler.zero_rest
    if scheduler.offsets:  # each group may end in a tile of one row
        down = min(problem.m, (problem.m + groups * (tile_m - 1)) // tile_m)
    gather = _pointer("gather", scheduler.gather) if gathers else None
    schedule = Schedule(kind, max(1 << (groups - 1).bit_length(), lanes), scheduler.zero_rest, lanes)
    return schedule, Routing(_pointer(kind, table), matrices, gather), down


def plan_gemm(problem: GemmProblem, config: Config, main_loop: Any, options: Mapping[str, Any]) -> Plan:
    operands, traits, tile, epilogue = _Operands(problem), traits_of(problem), config.tile, problem.epilogue
    a, w = operands.matrices("a", problem.a, traits.a), operands.matrices("w", problem.w, traits.w)
    schedule, routing, down = _schedule(problem, tile.m, not operands.gathers_first)
    bias = _pointer("bias", epilogue.bias), epilogue.bias.strides if epilogue.bias else (0, 0)
    out = Output(Pointer("out", problem.out.dtype), problem.out.strides, *bias)
    finishing = traits, epilogue.activation, epilogue.gate

    def product(out: Output, splits: int, split_tiles: int | None, finishing: tuple[Any, ...]) -> Launch:
        halves = finishing[0].halves
        sources = [part for side in (a, w) for part in (side.data, side.strides, side.scale, *side.scale_strides)]
        a_rows = problem.a.data.shape[1] if routing.gather else None
        sizes = a_rows, problem.m, problem.n // halves, problem.k, split_tiles
        arguments = (*sources, out, routing, *sizes, *finishing, schedule, main_loop, tile, config.non_temporal)
        grid = down * ceil_div(problem.n // halves, tile.n // halves), splits
        return Launch(gemm, grid, arguments, {"num_warps": tile.waves, **OPTIONS, **options})

    length = split_length(problem.k, config, traits)
    splits = ceil_div(problem.k, length) if schedule.kind == "dense" else 1
    if splits == 1 and within_reach(problem.out) and traits.halves == gate_halves(problem):
        return Plan((*operands.launches, product(out, 1, None, finishing)), operands.scratch)

    partials = Pointer("partials", torch.int32 if traits.a.element == "int8" else torch.float32)
    unfinished = Output(partials, (0, problem.n, 1), None, (0, 0))
    first = product(unfinished, splits, length // tile.k, (replace(traits, halves=1), None, None))
    finishing = replace(traits, halves=gate_halves(problem)), epilogue.activation, epilogue.gate
    n, width = problem.n // gate_halves(problem), _REDUCED_PER_LANE * schedule.lanes
    arguments = (
        partials,
        a.scale,
        *a.scale_strides[:2],
        w,
        out,
        problem.m,
        n,
        splits,
        *finishing,
        schedule.lanes,
        width,
    )
    grid = (problem.batch * problem.m * ceil_div(n, width),)
    reduction = Launch(reduce_splits, grid, arguments, {"num_warps": 1, **OPTIONS})
    scratch = operands.scratch | {"partials": 4 * splits * problem.batch * problem.m * problem.n}
    return Plan((*operands.launches, first, reduction), scratch)
