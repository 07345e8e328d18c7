"""The portable quantizers.

`quantize` does everything if a tile holds whole blocks, or the scales are given. Otherwise `measure` runs the prologue
and finds maxima first; a tensor's scale then follows from those in `quantize`, and other blocks' in a third kernel.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..device.pdl import grid_dependency_wait
from ..device.scaling import larger
from ..device.tiles import Strided, addresses
from .encoding import (
    Output,
    Scales,
    choose_scales,
    global_scale,
    load_scales,
    sizes,
    store_elements,
    store_scales,
    store_tiled_scales,
)
from .prologue import Moments, Source, fused_runs, rounded, swept_moments
from .windows import Window, elements, exists, groups, locate, moved

MOST_MAXIMA = tl.constexpr(1024)  # that `measure` leaves for a tensor's scale


class Measured(NamedTuple):
    """Scratch. `fused` is the result of the prologue, if there is one. `maxima` has a tensor for each of `sizes`."""

    fused: Any
    maxima: Any


@triton.jit
def _group_maxima(run: tl.tensor, FORMAT: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    maxima: tl.tuple = ()
    sides = sizes(run.reshape(run.shape[0], run.shape[1] // GROUP, GROUP), FORMAT)
    for side in tl.static_range(len(sides)):
        maxima += (tl.reduce(sides[side], 2, larger),)
    return maxima


@triton.jit
def _block_maxima(run: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """A block of several rows is as tall as the run."""
    maxima = _group_maxima(run, FORMAT, FORMAT.block_columns)
    if FORMAT.block_rows > 1:
        by_row, maxima = maxima, ()
        for side in tl.static_range(len(by_row)):
            maxima += (tl.reduce(by_row[side], 0, larger, keep_dims=True),)
    return maxima


@triton.jit
def _row_maxima(runs: tl.tuple, FORMAT: tl.constexpr) -> tl.tuple:
    maxima: tl.tuple = ()
    for side in tl.static_range(1 + FORMAT.zero_point):
        greatest = sizes(runs[0], FORMAT)[side]
        for i in tl.static_range(1, len(runs)):
            greatest = larger(greatest, sizes(runs[i], FORMAT)[side])
        maxima += (tl.reduce(greatest, 1, larger, keep_dims=True),)
    return maxima


@triton.jit
def _rounded_maxima(maxima: tl.tuple, STEPS: tl.constexpr) -> tl.tuple:
    """Rounding keeps order, so it can follow the search for a maximum."""
    results: tl.tuple = ()
    for side in tl.static_range(len(maxima)):
        results += (maxima[side].to(STEPS.rounds_to).to(tl.float32),)
    return results


@triton.jit
def _tensor_scale(out: Output, maxima: tl.tensor, count: tl.tensor, FORMAT: tl.constexpr) -> Scales:
    index = tl.arange(0, MOST_MAXIMA)[None, :]
    maximum = tl.reduce(tl.load(maxima + index, index < count, 0), 1, larger, keep_dims=True)
    scales: Scales = choose_scales((maximum,), None, FORMAT)
    tl.store(out.scale.base + tl.zeros((1, 1), tl.int32), scales.codes, tl.program_id(0) == 0)
    return scales


@triton.jit
def _quantize_tile(
    source: Source, out: Output, window: Window, moments: Moments, maxima: tl.tensor, count: tl.tensor,
    FORMAT: tl.constexpr, SCALES: tl.constexpr, STEPS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    runs = fused_runs(source, window, moments, STEPS, TILE)
    if SCALES == "row":
        scales = choose_scales(_rounded_maxima(_row_maxima(runs, FORMAT), STEPS), None, FORMAT)
    elif SCALES == "tensor":
        scales = _tensor_scale(out, maxima, count, FORMAT)
    elif SCALES != "block" and FORMAT.block_columns == 0:
        scales = load_scales(out, window, FORMAT, TILE.run, TILE.run)
    for i in tl.static_range(len(runs)):
        at = moved(window, i * TILE.run)
        if SCALES == "block":
            scales = choose_scales(
                _rounded_maxima(_block_maxima(runs[i], FORMAT), STEPS), global_scale(out, at), FORMAT
            )
        elif FORMAT.block_columns != 0:
            scales = load_scales(out, at, FORMAT, TILE.run, TILE.group)
        store_elements(out, at, runs[i], scales, FORMAT, SCALES == "static", STEPS)
        if TILE.tiling is not None:
            store_tiled_scales(out, at, scales.codes, TILE.tiling, TILE.run)
        elif SCALES == "block":
            store_scales(out, at, scales, FORMAT, TILE.run)
    if SCALES == "row":
        store_scales(out, window, scales, FORMAT, TILE.run)


@triton.jit(do_not_specialize=["R", "count"])
def quantize(
    source: Source, out: Output, maxima: tl.tensor, count: tl.tensor, R: tl.tensor, K: tl.tensor,
    FORMAT: tl.constexpr, SCALES: tl.constexpr, STEPS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`SCALES` are found by "block", by "row", or by "tensor" from `count` maxima; or are read: "chosen", "static"."""
    window = locate(tl.program_id(0), R, K, TILE)
    grid_dependency_wait(PDL)
    if TILE.sweeps:
        moments = swept_moments(source, window, STEPS.norm, TILE.run)
        for first in range(0, K, TILE.run):
            _quantize_tile(source, out, moved(window, first), moments, maxima, count, FORMAT, SCALES, STEPS, TILE)
    else:
        _quantize_tile(source, out, window, None, maxima, count, FORMAT, SCALES, STEPS, TILE)


@triton.jit
def _measure_tile(
    source: Source, measured: Measured, window: Window, moments: Moments, greatest: tl.tensor,
    FORMAT: tl.constexpr, PER_PROGRAM: tl.constexpr, STEPS: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    runs = fused_runs(source, window, moments, STEPS, TILE)
    for i in tl.static_range(len(runs)):
        at, run = moved(window, i * TILE.run), rounded(runs[i], STEPS.rounds_to)
        if measured.fused is not None:
            tl.store(elements(measured.fused, at, TILE.run), run, exists(at, TILE.run))
        if PER_PROGRAM:
            greatest = larger(greatest, tl.abs(run))
        else:
            maxima = _group_maxima(run, FORMAT, TILE.group)
            for side in tl.static_range(len(maxima)):
                entries, exist = groups(measured.maxima[side], at, TILE.run, TILE.group, 1, TILE.group)
                tl.store(entries, maxima[side], exist)
    return greatest


@triton.jit(do_not_specialize=["R", "tiles"])
def measure(
    source: Source, measured: Measured, tiles: tl.tensor, R: tl.tensor, K: tl.tensor,
    FORMAT: tl.constexpr, PER_PROGRAM: tl.constexpr, STEPS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One maximum `PER_PROGRAM`, or else [batch, R, groups of the tile]. The programs take the tiles in turn."""
    ROWS: tl.constexpr = TILE.rows
    RUN: tl.constexpr = TILE.run
    greatest = tl.zeros((ROWS, RUN), tl.float32)
    grid_dependency_wait(PDL)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        window = locate(tile, R, K, TILE)
        if TILE.sweeps:
            moments = swept_moments(source, window, STEPS.norm, TILE.run)
            for first in range(0, K, TILE.run):
                at = moved(window, first)
                greatest = _measure_tile(source, measured, at, moments, greatest, FORMAT, PER_PROGRAM, STEPS, TILE)
        else:
            greatest = _measure_tile(source, measured, window, None, greatest, FORMAT, PER_PROGRAM, STEPS, TILE)
    if PER_PROGRAM:
        tl.store(measured.maxima[0].base + tl.program_id(0), tl.reduce(tl.reduce(greatest, 1, larger), 0, larger))


@triton.jit
def _block_maximum(
    maxima: Strided, origin: tl.tensor, height: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    greatest = tl.zeros((1, WIDTH), tl.float32)
    for first in range(0, height * width, WIDTH):
        index = first + tl.arange(0, WIDTH)[None, :]
        entries = maxima.base + origin + index // width * maxima.strides[1] + index % width
        greatest = larger(greatest, tl.load(entries, index < height * width, 0))
    return tl.reduce(greatest, 1, larger, keep_dims=True)


@triton.jit(do_not_specialize=["R", "block_rows"])
def choose_block_scales(
    measured: Measured, out: Output, R: tl.tensor, columns: tl.tensor, block_rows: tl.tensor, block_columns: tl.tensor,
    FORMAT: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each scale, which covers `block_rows` by `block_columns` of a matrix of [R, columns] maxima."""
    down, across = (R - 1) // block_rows + 1, (columns - 1) // block_columns + 1
    program = tl.program_id(0).to(tl.int64)
    matrix, row, column = program // across // down, program // across % down, program % across
    top, left = row * block_rows, column * block_columns
    height, width = tl.minimum(R - top, block_rows), tl.minimum(columns - left, block_columns)
    grid_dependency_wait(PDL)
    maxima: tl.tuple = ()
    for side in tl.static_range(len(measured.maxima)):
        maxima += (_block_maximum(measured.maxima[side], (matrix * R + top) * columns + left, height, width, WIDTH),)
    scales, one = choose_scales(maxima, None, FORMAT), tl.arange(0, 1)
    tl.store(addresses(out.scale, matrix, row + one, column + one), scales.codes)
    if FORMAT.zero_point:
        tl.store(addresses(out.zero_point, matrix, row + one, column + one), scales.zero_point)
