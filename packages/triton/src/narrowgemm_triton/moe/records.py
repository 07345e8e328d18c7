"""The records of the route and combine kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from narrowgemm.backend import CombineKernel, CombineProblem, Plan, RouteKernel, RouteProblem
from narrowgemm_formats import ceil_div, power_of_two_above

from ..toolchain import portable_rejects

_LONGEST_CHUNK = 4096
_MOST_EXPERTS = 1 << 16  # a key, which is an expert and an index into a chunk, must fit 31 bits
_MOST_SLOTS = 1 << 26  # and so must an index into the chunks' counts
_SCAN_WIDTH = 128
_MOST_IN_FLIGHT = 16


@dataclass(frozen=True)
class Sort:
    """A program compares `queries` keys with all of a chunk's, `keys` at a time."""

    chunk: int
    queries: int
    keys: int
    warps: int


_AT_ONCE = (Sort(256, 8, 256, 1), Sort(1024, 8, 1024, 2), Sort(2048, 16, 2048, 4))


class Route(RouteKernel[Sort]):
    name = "triton.route"
    backend = "triton"
    rank = 0

    def rejects(self, problem: RouteProblem) -> str | None:
        if problem.experts > _MOST_EXPERTS or math.prod(problem.slots.ids.shape) > _MOST_SLOTS:
            return f"it sorts up to {_MOST_SLOTS} slots among up to {_MOST_EXPERTS} experts"
        return portable_rejects(problem.target)

    def configs(self, problem: RouteProblem) -> Sequence[Sort]:
        # A chunk as long as the experts are many keeps the scratch within a few words for each slot.
        chunk = min(max(power_of_two_above(problem.experts), 256), _LONGEST_CHUNK)
        chunked = Sort(chunk, 16, 256, 1)
        count = math.prod(problem.slots.ids.shape)
        at_once = [sort for sort in _AT_ONCE if count <= sort.chunk][:1]
        return at_once + [chunked] * (count > chunk or not at_once)

    def plan(self, problem: RouteProblem, config: Sort) -> Plan:
        from ..device.pdl import dependent_launch
        from ..device.slots import routing
        from ..launcher import Pointer
        from .route import merge_chunks, scan_chunks, sort_chunks

        count, experts, per_row = math.prod(problem.slots.ids.shape), problem.experts, problem.slots.per_row
        given, chunks, filled = routing(problem.slots, experts), ceil_div(count, config.chunk), min(count, config.chunk)
        offsets, gather, positions, ends, shifts = (
            Pointer(name, torch.int32) for name in ("offsets", "gather", "positions", "ends", "shifts")
        )
        programs = chunks * (ceil_div(filled, config.queries) + ceil_div(experts, config.queries))
        written = (offsets, gather, positions) if chunks == 1 else (ends, None, positions)
        sizes = (count, filled, chunks, per_row, config.chunk, config.queries, config.keys)
        sort = dependent_launch(problem, sort_chunks, programs, given, *written, *sizes, warps=config.warps)
        if chunks == 1:
            return Plan((sort,))
        tiling = (config.chunk, _SCAN_WIDTH)
        scan = dependent_launch(
            problem, scan_chunks, experts + 1, ends, shifts, offsets, chunks, experts, *tiling, warps=1
        )
        merge = dependent_launch(
            problem,
            merge_chunks,
            ceil_div(count, _SCAN_WIDTH),
            given,
            shifts,
            gather,
            positions,
            count,
            per_row,
            *tiling,
        )
        return Plan((sort, scan, merge), {"ends": 4 * chunks * experts, "shifts": 4 * chunks * (experts + 1)})


@dataclass(frozen=True)
class Columns:
    """The share of a token's row that one program sums."""

    columns: int
    warps: int


class Combine(CombineKernel[Columns]):
    name = "triton.combine"
    backend = "triton"
    rank = 0

    def rejects(self, problem: CombineProblem) -> str | None:
        return portable_rejects(problem.target)

    def configs(self, problem: CombineProblem) -> Sequence[Columns]:
        tokens, h = problem.out.shape
        wide, narrow = Columns(1024, 4), Columns(256, 2)
        fills_gpu = tokens * (h // wide.columns) >= 2 * problem.target.compute_units
        return [wide, narrow] if fills_gpu else [narrow, wide]

    def plan(self, problem: CombineProblem, config: Columns) -> Plan:
        from ..device.pdl import dependent_launch
        from ..device.slots import routing
        from ..device.tiles import strided
        from ..launcher import Pointer
        from .combine import combine

        tokens, h = problem.out.shape
        top_k = math.prod(problem.slots.ids.shape) // tokens
        tensors = (strided("y", problem.y), strided("weights", problem.weights), strided("out", problem.out))
        rows = (
            (None, Pointer("positions", torch.int32))
            if problem.sorted
            else (routing(problem.slots, problem.experts), None)
        )
        sizes = (h, top_k, min(top_k, _MOST_IN_FLIGHT), config.columns)
        programs = tokens * ceil_div(h, config.columns)
        return Plan((dependent_launch(problem, combine, programs, *tensors, *rows, *sizes, warps=config.warps),))
