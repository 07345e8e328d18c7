"""The record of the general GEMM."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from narrowgemm.backend import GemmKernel, GemmProblem, Operand, Plan
from narrowgemm_formats import ceil_div

from ..toolchain import portable_rejects


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int


_NARROW, _SQUARE, _LARGE = Tile(16, 32, 128, 4), Tile(64, 64, 64, 4), Tile(128, 128, 64, 8)


def _dot_type(problem: GemmProblem) -> str:
    """The type in which both operands' elements are exact."""
    a, w = problem.a, problem.w
    if a.format is None or w.format is None:
        return a.element
    whole_rows = a.format.block[1] is None and w.format.block[1] is None
    raw = not problem.out.dtype.is_floating_point
    return "int8" if a.element == w.element == "int8" and (whole_rows or raw) else "bfloat16"


def _groups_scaled_in_the_sum(problem: GemmProblem) -> list[int]:
    dot = _dot_type(problem)
    formats = [operand.format for operand in (problem.a, problem.w) if operand.format and dot != "int8"]
    return [format.block[1] for format in formats if format.block[1] and (format.scale != "e8m0" or dot == "float16")]


class GeneralGemm(GemmKernel[Tile]):
    name = "triton.gemm"
    backend = "triton"
    rank = 0
    features = frozenset({"bias", "activation", "fast_accum", "batch_invariant"})

    def rejects(self, problem: GemmProblem) -> str | None:
        return portable_rejects(problem.target.name)

    def configs(self, problem: GemmProblem) -> Sequence[Tile]:
        if problem.batch_invariant:
            return [_SQUARE]
        large_tiles = problem.batch * (problem.m // _LARGE.m) * (problem.n // _LARGE.n)
        fills_card = large_tiles >= problem.target.compute_units and _dot_type(problem) != "float32"
        best = _NARROW if problem.m <= 2 * _NARROW.m else _LARGE if fills_card else _SQUARE
        return sorted((_NARROW, _SQUARE, _LARGE), key=lambda tile: tile != best)

    def accumulator(self, problem: GemmProblem, config: Tile) -> str:
        return "int32" if _dot_type(problem) == "int8" else "float32"

    def plan(self, problem: GemmProblem, config: Tile) -> Plan:
        import triton.language as tl

        from ..device.format_constants import Coding, bits_of
        from ..launcher import Launch, Pointer
        from .kernel import general_gemm

        def operand(name: str, given: Operand) -> tuple[Any, ...]:
            if given.format is None or given.scale is None:
                return Pointer(name, given.data.dtype), given.data.strides, None, None, Coding(given.element)
            data, scale = Pointer(name, bits_of(given.data)), Pointer(f"{name}_scale", bits_of(given.scale))
            return data, given.data.strides, scale, given.scale.strides, Coding.of(given.format)

        bias = (
            (Pointer("bias", problem.epilogue.bias.dtype), problem.epilogue.bias.strides)
            if problem.epilogue.bias
            else (None, None)
        )
        groups = _groups_scaled_in_the_sum(problem)
        step = math.gcd(16 if _dot_type(problem) == "float32" else config.k, *groups)  # longer float32 steps spill
        arguments = (
            *operand("a", problem.a),
            *operand("w", problem.w),
            *(Pointer("out", problem.out.dtype), problem.out.strides, *bias, problem.epilogue.activation),
            *(problem.m, problem.n, problem.k),
            *(getattr(tl, _dot_type(problem)), bool(groups), config.m, config.n, step),
        )
        tiles = problem.batch * ceil_div(problem.m, config.m) * ceil_div(problem.n, config.n)
        return Plan((Launch(general_gemm, (tiles,), arguments, {"num_warps": config.warps, "num_stages": 2}),))
