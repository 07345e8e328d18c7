"""The launches of a GEMM: copies of what is misaligned, the product, and the sum of a split K."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from narrowgemm.backend import GemmProblem, Operand, Plan, View
from narrowgemm_formats import ceil_div
from narrowgemm_triton.device.format_constants import bits_of
from narrowgemm_triton.launcher import Launch, Pointer

from .epilogue import add_splits
from .gemm_kernel import gemm
from .limits import LANES, OPTIONS, within_reach
from .realign import realign
from .sides import Side, sides
from .tiles import Config

_WORD = 4  # bytes: the narrowest load that goes straight to LDS
_COPY_BLOCK = 1024
_SUMS_PER_LANE = 4


class _Planner:
    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.scratch: dict[str, int] = {}

    def realigned(self, name: str, view: View, alignment: int) -> tuple[str, View]:
        batch, rows, columns = view.shape
        pitch = columns + -columns % (alignment // view.dtype.itemsize)
        copy, bits = f"{name}_realigned", bits_of(view)
        self.scratch[copy] = batch * rows * pitch * view.dtype.itemsize
        arguments = (Pointer(name, bits), *view.strides, Pointer(copy, bits), rows, columns, pitch, _COPY_BLOCK)
        self.launches.append(Launch(realign, (batch * ceil_div(rows * pitch, _COPY_BLOCK),), arguments, OPTIONS))
        return copy, View.dense(view.dtype, (batch, rows, pitch))

    def data(self, name: str, view: View) -> tuple[Pointer, tuple[int, ...]]:
        if not (view.rows_aligned and within_reach(view)):
            name, view = self.realigned(name, view, 16)
        return Pointer(name, torch.uint8), view.strides[:2]

    def scales(self, name: str, operand: Operand, side: Side) -> tuple[Pointer, tuple[int, ...]]:
        """The strides between matrices, rows and words."""
        view = operand.scale
        assert view is not None
        if side.scaling in ("row", "folded row"):
            return Pointer(name, bits_of(view)), (*view.strides[:2], 0)
        per_word = _WORD // view.dtype.itemsize
        whole_words = all(count % per_word == 0 for count in (*view.strides[:2], view.shape[2]))
        if not (within_reach(view) and (per_word == 1 or (view.aligned and view.strides[2] == 1 and whole_words))):
            name, view = self.realigned(name, view, _WORD)  # a tiled layout has whole words, so it keeps its order
        if side.tiled_scales and side.scaling == "group":
            return Pointer(name, bits_of(view)), (view.strides[0], 1, view.shape[1])
        return Pointer(name, bits_of(view)), (view.strides[0], view.strides[1] // per_word, view.strides[2])


def plan_gemm(problem: GemmProblem, config: Config, main_loop: Any, options: Mapping[str, Any]) -> Plan:
    assert problem.target.name is not None
    planner, tile, lanes, (a, w) = _Planner(), config.tile, LANES[problem.target.name], sides(problem)
    a_scale, a_strides = planner.scales("a_scale", problem.a, a)
    w_scales = planner.scales("w_scale", problem.w, w)
    a_data, w_data = planner.data("a", problem.a.data), planner.data("w", problem.w.data)
    operands = (*a_data, a_scale, *a_strides, a, *w_data, *w_scales, w)
    bias = (
        (Pointer("bias", problem.epilogue.bias.dtype), problem.epilogue.bias.strides)
        if problem.epilogue.bias
        else (None, (0, 0))
    )
    outputs: tuple[Any, ...] = (
        Pointer("out", problem.out.dtype),
        problem.out.strides,
        *bias,
        problem.epilogue.activation,
    )

    steps = ceil_div(problem.k, a.step)
    split_steps = ceil_div(steps, config.splits)
    splits = ceil_div(steps, split_steps)
    partial = splits > 1 or not within_reach(problem.out)
    partials = Pointer("partials", torch.int32 if a.element == "int8" else torch.float32)
    sums = (partials, (0, problem.n, 1), None, (0, 0), None) if partial else outputs
    arguments = (*operands, *sums, problem.m, problem.n, problem.k, split_steps, main_loop, tile, lanes, partial)
    launches = planner.launches
    launches.append(
        Launch(gemm, (tile.count(problem), splits), arguments, {"num_warps": tile.waves, **OPTIONS, **options})
    )
    if partial:
        planner.scratch["partials"] = 4 * splits * math.prod(problem.out.shape)
        width = _SUMS_PER_LANE * lanes
        arguments = (
            partials,
            a_scale,
            *a_strides[:2],
            a,
            *w_scales,
            w,
            *outputs,
            problem.m,
            problem.n,
            splits,
            lanes,
            width,
        )
        grid = (problem.batch * problem.m * ceil_div(problem.n, width),)
        launches.append(Launch(add_splits, grid, arguments, {"num_warps": 1, **OPTIONS}))
    return Plan(tuple(launches), planner.scratch)
