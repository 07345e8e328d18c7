"""The launches of the portable quantizers."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton.language as tl

from narrowgemm.backend import Plan, Prologue, QuantizeProblem, View
from narrowgemm_formats import Tiling, ceil_div

from ..device.format_constants import FormatConstants, bits_of
from ..device.pdl import dependent_launch
from ..device.tiles import Strided, strided
from ..launcher import Launch, Pointer
from .encoding import Output
from .kernels import MOST_MAXIMA, Measured, choose_block_scales, measure, quantize
from .prologue import Source
from .tiles import Tile, free_tiles, scale_tiling

_FACTORS = ("norm_weight", "norm_bias", "multiplier")


@dataclass(frozen=True)
class Steps:
    """The constants of a `Prologue`. `norm` may be "none", and its result `rounds_to` float32 if it has no steps.

    The factors are `shared` if all rows have the same ones, and a row that does not exist may take them too.
    """

    norm: Any
    gate: Any
    hadamard_stages: int
    shared: bool
    rounds_to: Any
    from_bfloat16: bool


@dataclass(frozen=True)
class Digit:
    """A scale's row or column, over `unit` and modulo `base`, moves it by `stride` within a layout's tile."""

    of_row: bool
    unit: int
    base: int
    stride: int


@dataclass(frozen=True)
class TilingConstants:
    rows: int
    columns: int
    fill: int
    count: int
    digits: tuple[Digit, ...]


@dataclass(frozen=True)
class TileConstants:
    """A `Tile` as a problem uses it. `columns` is 0 if a program takes whole rows, and `whole` says that it divides K.

    The grid covers a multiple of `padded_rows`. `tiling` is that of the scales, or None.
    """

    rows: int
    runs: int
    run: int
    group: int
    columns: int
    whole: bool
    sweeps: bool
    batched: bool
    padded_rows: int
    tiling: Any
    wide: bool


def _steps(problem: QuantizeProblem) -> Steps:
    steps, dtype = problem.prologue, getattr(tl, str(problem.x.dtype).removeprefix("torch."))
    factors = [view for name in _FACTORS if (view := getattr(steps, name))]
    one_row_a_scale = problem.format.block[0] == 1 or problem.static
    return Steps(
        norm=tl.constexpr(steps.norm.kind if steps.norm else "none"),
        gate=steps.gate and tl.constexpr(steps.gate),
        hadamard_stages=(steps.hadamard or 1).bit_length() - 1,
        shared=one_row_a_scale and all(view.strides[1] == 0 for view in factors),
        rounds_to=tl.float32 if steps == Prologue() else dtype,
        from_bfloat16=dtype == tl.bfloat16,
    )


def _tiling_constants(tiling: Tiling) -> TilingConstants:
    bases, digits, stride = (*tiling.rows, *tiling.columns), [], 1
    for digit in reversed(tiling.order):
        of_row = digit < len(tiling.rows)
        unit = math.prod(bases[digit + 1 : len(tiling.rows) if of_row else None])
        digits.append(Digit(of_row, unit, bases[digit], stride))
        stride *= bases[digit]
    return TilingConstants(*tiling.tile, tiling.fill, len(digits), tuple(digits))


def _tile_constants(problem: QuantizeProblem, tile: Tile) -> TileConstants:
    (batch, _, k), tiling, sweeps = problem.logical_shape("out"), scale_tiling(problem), tile.sweeps(problem)
    return TileConstants(
        rows=tile.rows,
        runs=tile.runs,
        run=tile.run,
        group=tile.group(problem),
        columns=0 if sweeps or tile.spans_rows(problem) else tile.runs * tile.run,
        whole=k % (tile.runs * tile.run) == 0,
        sweeps=sweeps,
        batched=batch > 1,
        padded_rows=tile.padded_rows(problem),
        tiling=tiling and tl.constexpr(_tiling_constants(tiling)),
        wide=tile.wide,
    )


def _source(problem: QuantizeProblem, name: str = "x") -> Source:
    steps = problem.prologue
    tensors = [strided(field, getattr(steps, field)) for field in ("residual", *_FACTORS)]
    residual, weight, bias, multiplier = tensors
    return Source(strided(name, problem.x), residual, weight, bias, multiplier, steps.norm and float(steps.norm.eps))


def _output(problem: QuantizeProblem) -> Output:
    out = problem.out
    return Output(
        strided("data", out.data, torch.uint8),
        out.scale and strided("scale", out.scale, bits_of(out.scale)),
        strided("zero_point", out.zero_point),
        strided("global_scale", out.global_scale),
        out.data.shape[2],
    )


def _sizes_and_constants(problem: QuantizeProblem, mode: str | bool, tile: Tile) -> tuple[Any, ...]:
    """The arguments with which `quantize` and `measure` both end."""
    format = FormatConstants.of(problem.format, problem.rounding)
    return *problem.logical_shape("out")[1:], format, mode, _steps(problem), _tile_constants(problem, tile)


def quantize_launch(problem: QuantizeProblem, tile: Tile, scales: str, source: str = "x", maxima: int = 0) -> Launch:
    tensors = (_source(problem, source), _output(problem), Pointer("maxima", torch.float32) if maxima else None, maxima)
    rest = _sizes_and_constants(problem, scales, tile)
    return dependent_launch(problem, quantize, tile.count(problem), *tensors, *rest, warps=tile.warps)


def _choosing_launch(problem: QuantizeProblem, measured: Measured, group: int) -> Launch:
    (batch, rows, k), (block_rows, block_columns) = problem.logical_shape("out"), problem.format.block
    height, columns = batch * rows if block_rows is None else rows, ceil_div(k, group)
    block = (block_rows or height, block_columns // group if block_columns else columns)
    constants = (FormatConstants.of(problem.format, problem.rounding), 4096 if block_rows is None else 128)
    programs = math.prod(problem.format.scale_shape((batch, rows, k)))
    arguments = (measured, _output(problem), height, columns, *block, *constants)
    return dependent_launch(problem, choose_block_scales, programs, *arguments)


def measuring_plan(problem: QuantizeProblem, tile: Tile) -> Plan:
    """For dynamic scales whose blocks no tile holds. The prologue's result waits in scratch for the last launch."""
    (batch, rows, k), format, tiles = problem.logical_shape("out"), problem.format, tile.count(problem)
    per_program, fused = format.per_tensor and not format.zero_point, problem.prologue != Prologue()
    programs = min(tiles, MOST_MAXIMA.value) if per_program else tiles
    maxima = View.dense(torch.float32, (programs,) if per_program else (batch, rows, ceil_div(k, tile.group(problem))))
    values = View.dense(problem.x.dtype, (batch, rows, k)) if fused else None
    names = ("maxima", "maxima_below")[: 1 + format.zero_point]
    measured = Measured(
        strided("values", values), tuple(Strided(Pointer(n, maxima.dtype), maxima.strides) for n in names)
    )
    rest = _sizes_and_constants(problem, per_program, tile)
    launches = [
        dependent_launch(problem, measure, programs, _source(problem), measured, tiles, *rest, warps=tile.warps)
    ]
    if not per_program:
        launches.append(_choosing_launch(problem, measured, tile.group(problem)))
    plain = problem if values is None else replace(problem, x=values, prologue=Prologue())
    last = (free_tiles(plain)[0] if fused else tile, "tensor" if per_program else "chosen", "values" if fused else "x")
    launches.append(quantize_launch(plain, *last, maxima=programs * per_program))
    scratch = dict.fromkeys(names, maxima.span_bytes) | ({} if values is None else {"values": values.span_bytes})
    return Plan(tuple(launches), scratch)
