"""The record of the general GEMM."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from narrowgemm.backend import GemmKernel, GemmProblem, Operand, Plan, Target, View
from narrowgemm_formats import Format, ceil_div

from ..toolchain import portable_rejects, triton_rejects

_SCALED_ELEMENTS = {"e4m3fn": "e4m3", "e5m2": "e5m2", "e2m1": "e2m1"}  # as `tl.dot_scaled` names them
_SCALED_K, _MX_BLOCK = 128, 32


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int


_NARROW, _SQUARE, _LARGE = Tile(16, 32, 128, 4), Tile(64, 64, 64, 4), Tile(128, 128, 64, 8)


@dataclass(frozen=True)
class Dot:
    """How a K tile is multiplied: as values of `dtype`, or if `native` as stored, by a scaled matrix instruction.

    The elements carry the "whole" of their scale, its "power" of two, or "none". What is left multiplies each tile's
    product if `scales_each_tile`, and else the accumulator at the end.
    """

    dtype: Any
    native: bool
    a_element: Any
    w_element: Any
    a_carries: Any
    w_carries: Any
    scales_each_tile: bool


def _dot_type(problem: GemmProblem) -> str:
    """The type in which both operands' elements are exact."""
    a, w = problem.a, problem.w
    if a.format is None or w.format is None:
        return a.element
    whole_rows = a.format.block[1] is None and w.format.block[1] is None and not w.format.zero_point
    raw = not problem.out.dtype.is_floating_point
    return "int8" if a.element == w.element == "int8" and (whole_rows or raw) else "bfloat16"


def _is_native(problem: GemmProblem) -> bool:
    """AMD's scaled instructions accumulate in float32. Hopper's fp8 ones keep too few bits for this kernel's bound."""

    def fits(format: Format | None) -> bool:
        if format is None or format.element not in _SCALED_ELEMENTS:
            return False
        return (format.block[1] or 0) % (_MX_BLOCK if format.scale == "e8m0" else _SCALED_K) == 0

    return problem.target.name in ("gfx950", "gfx1250") and fits(problem.a.format) and fits(problem.w.format)


def _carried(problem: GemmProblem, format: Format | None) -> str:
    """The part of a scale whose product with any element is exact in the matrix unit's type."""
    if format is None or (format.per_byte == 2 and format.scale == "e4m3fn" and not _is_native(problem)):
        return "whole"
    if _dot_type(problem) in ("int8", "float16"):
        return "none"
    return "whole" if format.scale == "e8m0" else "power"


def _groups_scaled_each_tile(problem: GemmProblem) -> list[int]:
    formats = [] if _dot_type(problem) == "int8" else [problem.a.format, problem.w.format]
    return [
        format.block[1] for format in formats if format and format.block[1] and _carried(problem, format) != "whole"
    ]


def _tiles(problem: GemmProblem) -> tuple[Tile, ...]:
    """On Hopper the narrow one uses `mma.sync`. Triton before 3.9 miscompiles that for 4-bit elements at a K of 16."""
    nibbles = any(x.format and x.format.per_byte == 2 for x in (problem.a, problem.w))
    if problem.target.name == "sm90" and nibbles and any(group % 32 for group in _groups_scaled_each_tile(problem)):
        return _SQUARE, _LARGE
    return _NARROW, _SQUARE, _LARGE


def _tiles_down(problem: GemmProblem, tile_rows: int) -> int:
    """At most: each group, and the rows after the last, may end in a tile that is not full."""
    if problem.scheduler.slots:
        return problem.m
    return min(problem.m, ceil_div(problem.m, tile_rows) + (problem.batch if problem.scheduler.offsets else 0))


def _scheduling(target: Target) -> dict[str, Any]:
    """LLVM's usual instruction scheduler. On gfx1250 Triton picks "coexec", which aborts on some pairs of formats."""
    if target.name == "gfx1250" and triton_rejects("3.8.0") is None:
        return {"llvm_fn_attrs": "amdgpu-sched-strategy=max-occupancy"}
    return {}


class GeneralGemm(GemmKernel[Tile]):
    name = "triton.gemm"
    backend = "triton"
    rank = 0
    features = frozenset(
        {"bias", "activation", "gate", "fast_accum", "batch_invariant"}
        | {"counts", "offsets", "zero_rest", "gather", "slots"}
        | {"w_zero_point", "a_global_scale", "w_global_scale"}
    )

    def rejects(self, problem: GemmProblem) -> str | None:
        if problem.w.zero_point and not problem.out.dtype.is_floating_point:
            return "its raw product has no zero points"
        return portable_rejects(problem.target)

    def configs(self, problem: GemmProblem) -> Sequence[Tile]:
        if problem.batch_invariant:
            return [_SQUARE]
        scheduler = problem.scheduler
        rows = scheduler.typical_rows or (ceil_div(problem.m, problem.batch) if scheduler.grouped else problem.m)
        large_tiles = problem.batch * (rows // _LARGE.m) * (problem.n // _LARGE.n)
        fills_gpu = large_tiles >= problem.target.compute_units and _dot_type(problem) != "float32"
        best = _NARROW if rows <= 2 * _NARROW.m else _LARGE if fills_gpu else _SQUARE
        return sorted(_tiles(problem), key=lambda tile: tile != best)

    def accumulator(self, problem: GemmProblem, config: Tile) -> str:
        return "int32" if _dot_type(problem) == "int8" else "float32"

    def plan(self, problem: GemmProblem, config: Tile) -> Plan:
        import triton.language as tl

        from ..device.format_constants import FormatConstants, bits_of
        from ..device.slots import routing
        from ..device.tiles import strided
        from ..launcher import Launch, Pointer
        from .kernel import general_gemm
        from .operands import Parts
        from .scheduler import Schedule

        def parts(name: str, operand: Operand) -> Parts:
            return Parts(
                strided(name, operand.data, bits_of(operand.data) if operand.format else None),
                operand.scale and strided(f"{name}_scale", operand.scale, bits_of(operand.scale)),
                strided(f"{name}_zero_point", operand.zero_point, torch.int8),
                strided(f"{name}_global_scale", operand.global_scale),
                operand.data.shape[2],
            )

        def vector(name: str, view: View | None) -> Pointer | None:
            return None if view is None else Pointer(name, view.dtype)

        operands, epilogue, scheduler = (problem.a, problem.w), problem.epilogue, problem.scheduler
        groups, native, slots = _groups_scaled_each_tile(problem), _is_native(problem), scheduler.slots
        k_tile = _SCALED_K if native else 16 if _dot_type(problem) == "float32" else config.k  # longer ones spill
        dot = Dot(
            dtype=getattr(tl, _dot_type(problem)),
            native=native,
            a_element=tl.constexpr(_SCALED_ELEMENTS.get(problem.a.element)),
            w_element=tl.constexpr(_SCALED_ELEMENTS.get(problem.w.element)),
            a_carries=tl.constexpr(_carried(problem, problem.a.format)),
            w_carries=tl.constexpr(_carried(problem, problem.w.format)),
            scales_each_tile=bool(groups),
        )
        schedule = Schedule(
            problem.batch,
            vector("counts", scheduler.counts),
            vector("offsets", scheduler.offsets),
            vector("gather", scheduler.gather),
            routing(slots, problem.batch) if slots else None,
            slots.per_row if slots else None,
        )
        down = _tiles_down(problem, config.m)
        arguments = (
            *(
                parts("a", problem.a),
                parts("w", problem.w),
                strided("out", problem.out),
                strided("bias", epilogue.bias),
            ),
            *(schedule, problem.m, problem.n, problem.k, down),
            *(FormatConstants.of(x.format) if x.format else FormatConstants(x.element) for x in operands),
            *(dot, epilogue.activation, epilogue.gate, scheduler.zero_rest),
            *(config.m, config.n, math.gcd(k_tile, *groups)),
        )
        programs = (1 if scheduler.grouped else problem.batch) * down * ceil_div(problem.n, config.n)
        options = {"num_warps": config.warps, "num_stages": 2} | _scheduling(problem.target)
        return Plan((Launch(general_gemm, (programs,), arguments, options),))
