"""The values that a quantizer is to encode: `x` through the steps of a `Prologue`.

A tile is a tuple of runs, each [rows, RUN], since one tensor would round a row up to a power of two. Values that do not
exist are 0.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from ..device.epilogue import gated
from ..device.nvidia import round_to_bfloat16, widen_bfloat16
from ..device.tiles import Strided
from .windows import Window, elements, exists, load_wide, moved


class Source(NamedTuple):
    """`x`, and the tensors and `eps` of a `Prologue`, each None if it is unused."""

    x: Any
    residual: Any
    norm_weight: Any
    norm_bias: Any
    multiplier: Any
    eps: Any


class Moments(NamedTuple):
    """[rows, 1] each: a norm is `(x - mean) * reciprocal`. An RMS norm has a `mean` of 0."""

    mean: Any
    reciprocal: Any


@triton.jit
def _widened(values: tl.tensor) -> tl.tensor:
    if is_cuda() and values.dtype == tl.bfloat16:
        values = widen_bfloat16(values)
    return values.to(tl.float32)


@triton.jit
def _load_runs(
    tensor: Strided, window: Window, RUNS: tl.constexpr, RUN: tl.constexpr, WIDE: tl.constexpr, offset: tl.tensor = 0
) -> tl.tuple:
    """No runs if the tensor is None."""
    runs: tl.tuple = ()
    if tensor is not None:
        for i in tl.static_range(RUNS):
            at = moved(window, i * RUN)
            if WIDE:
                runs += (load_wide(tensor, at, RUN, offset),)
            else:
                runs += (tl.load(elements(tensor, at, RUN, offset), exists(at, RUN), 0),)
    return runs


@triton.jit
def _summed(
    source: Source, window: Window, RUNS: tl.constexpr, RUN: tl.constexpr, STORE: tl.constexpr, offset: tl.tensor = 0,
    WIDE: tl.constexpr = False,
) -> tl.tuple:  # fmt: skip
    """Runs of `x` plus the residual, which takes the sum if `STORE`. Every load is issued before the first store."""
    x, residual = (
        _load_runs(source.x, window, RUNS, RUN, WIDE, offset),
        _load_runs(source.residual, window, RUNS, RUN, WIDE, offset),
    )
    runs: tl.tuple = ()
    for i in tl.static_range(RUNS):
        run = x[i]
        if source.residual is not None:
            run = (_widened(run) + _widened(residual[i])).to(run.dtype)
            if STORE:
                _store_in_place(source.residual, moved(window, i * RUN), run, offset)
        runs += (_widened(run),)
    return runs


@triton.jit
def _store_in_place(tensor: Strided, window: Window, run: tl.tensor, offset: tl.tensor) -> None:
    tl.store(elements(tensor, window, run.shape[1], offset), run, exists(window, run.shape[1]))


@triton.jit
def _every_other_column(tensor: Strided, FIRST: tl.constexpr) -> Strided:
    step = tl.cast(tensor.strides[2], tl.int64)
    return Strided(tensor.base + FIRST * step, (tensor.strides[0], tensor.strides[1], 2 * step))


@triton.jit
def _gated_runs(source: Source, window: Window, GATE: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    runs: tl.tuple = ()
    if GATE.interleaved and source.residual is not None:
        # To split pairs with a strided residual, Triton 3.6 gives every thread the whole tile, and ptxas stalls.
        sides: tl.tuple = ()
        for side in tl.static_range(2):
            x, residual = _every_other_column(source.x, side), _every_other_column(source.residual, side)
            sides += (_summed(Source(x, residual, None, None, None, None), window, RUNS, RUN, True),)
        for i in tl.static_range(RUNS):
            runs += (gated(sides[0][i], sides[1][i], GATE),)
    elif GATE.interleaved:
        doubled = Window(window.matrix, window.rows, window.real, 2 * window.first, 2 * window.K, window.whole)
        pairs = _summed(source, doubled, RUNS, 2 * RUN, True)
        for i in tl.static_range(RUNS):
            g, u = tl.split(pairs[i].reshape(pairs[i].shape[0], RUN, 2))
            runs += (gated(g, u, GATE),)
    else:
        gates, ups = _summed(source, window, RUNS, RUN, True), _summed(source, window, RUNS, RUN, True, window.K)
        for i in tl.static_range(RUNS):
            runs += (gated(gates[i], ups[i], GATE),)
    return runs


@triton.jit
def _centered(run: tl.tensor, window: Window, mean: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    if NORM == "layer":
        run = tl.where(exists(window, run.shape[1]), run - mean, 0.0)
    return run


@triton.jit
def _mean(sums: tl.tensor, window: Window) -> tl.tensor:
    return tl.sum(sums, 1, keep_dims=True) / window.K


@triton.jit
def _reciprocal(source: Source, window: Window, squares: tl.tensor) -> tl.tensor:
    return tl.where(window.real[:, None], tl.rsqrt(_mean(squares, window) + source.eps), 0.0)


@triton.jit
def _moments_of_runs(source: Source, window: Window, runs: tl.tuple, NORM: tl.constexpr) -> Moments:
    mean, squares = tl.zeros((runs[0].shape[0], 1), tl.float32), tl.zeros_like(runs[0])
    if NORM == "layer":
        sums = runs[0]
        for i in tl.static_range(1, len(runs)):
            sums += runs[i]
        mean = _mean(sums, window)
    for i in tl.static_range(len(runs)):
        centered = _centered(runs[i], moved(window, i * runs[i].shape[1]), mean, NORM)
        squares = tl.fma(centered, centered, squares)
    return Moments(mean, _reciprocal(source, window, squares))


@triton.jit
def swept_moments(source: Source, window: Window, NORM: tl.constexpr, RUN: tl.constexpr) -> Moments:
    """Of rows that registers cannot hold, which are read once more for each moment."""
    ROWS: tl.constexpr = window.rows.shape[0]
    mean, squares = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, RUN), tl.float32)
    if NORM == "layer":
        sums = tl.zeros((ROWS, RUN), tl.float32)
        for first in range(0, window.K, RUN):
            sums += _summed(source, moved(window, first), 1, RUN, False)[0]
        mean = _mean(sums, window)
    for first in range(0, window.K, RUN):
        at = moved(window, first)
        centered = _centered(_summed(source, at, 1, RUN, False)[0], at, mean, NORM)
        squares = tl.fma(centered, centered, squares)
    return Moments(mean, _reciprocal(source, window, squares))


@triton.jit
def _butterflies(run: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Columns `DISTANCE` apart become their sum and their difference.

    A pair's exclusive or, less one's own bits, is the partner's. That is one shuffle, or within a thread none.
    """
    pairs = run.reshape(run.shape[0] * run.shape[1] // (2 * DISTANCE), 2, DISTANCE)
    bits = pairs.to(tl.int32, bitcast=True)
    partner = (bits ^ tl.xor_sum(bits, 1, keep_dims=True)).to(tl.float32, bitcast=True)
    signs = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, :, None]
    return tl.fma(pairs, signs, partner).reshape(run.shape)


@triton.jit
def _rotated(run: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """By the Hadamard matrix of order 2^STAGES, which is not normalized."""
    for stage in tl.static_range(STAGES):
        run = _butterflies(run, 1 << stage)
    return run


@triton.jit
def _load_factors(source: Source, window: Window, SHARED: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """If they are `SHARED` by all rows, the compiler is shown that, and loads them once."""
    if SHARED:
        rows, real = tl.zeros_like(window.rows), tl.full(window.rows.shape, True, tl.int1)
        window = Window(window.matrix, rows, real, window.first, window.K, window.whole)
    return (
        _load_runs(source.norm_weight, window, TILE.runs, TILE.run, TILE.wide),
        _load_runs(source.norm_bias, window, TILE.runs, TILE.run, TILE.wide),
        _load_runs(source.multiplier, window, TILE.runs, TILE.run, TILE.wide),
    )


@triton.jit
def fused_runs(source: Source, window: Window, moments: Moments, STEPS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """float32 runs that are yet to be `rounded`. Under a norm with no `moments`, they span their rows."""
    RUNS: tl.constexpr = TILE.runs
    RUN: tl.constexpr = TILE.run
    NORMALIZER: tl.constexpr = 2.0 ** (STEPS.hadamard_stages / -2)  # applied first, so that no sum overflows early
    if RUNS <= 2:  # for latency; a longer tile has no registers to hold them so long
        weights, biases, multipliers = _load_factors(source, window, STEPS.shared, TILE)
    if STEPS.gate is None:
        given = _summed(source, window, RUNS, RUN, True, 0, TILE.wide)
    else:
        given = _gated_runs(source, window, STEPS.gate, RUNS, RUN)
    if STEPS.norm != "none" and moments is None:
        moments = _moments_of_runs(source, window, given, STEPS.norm)
    if RUNS > 2:
        weights, biases, multipliers = _load_factors(source, window, STEPS.shared, TILE)
    runs: tl.tuple = ()
    for i in tl.static_range(RUNS):
        run = given[i]
        if STEPS.norm != "none":
            run = _centered(run, moved(window, i * RUN), moments.mean, STEPS.norm) * moments.reciprocal
        if source.norm_bias is not None:
            run = tl.fma(run, 1.0 if source.norm_weight is None else _widened(weights[i]), _widened(biases[i]))
        elif source.norm_weight is not None:
            run *= _widened(weights[i])
        run *= NORMALIZER if source.multiplier is None else _widened(multipliers[i]) * NORMALIZER
        runs += (_rotated(run, STEPS.hadamard_stages),)
    return runs


@triton.jit
def rounded(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """float32 values, made exact in `TYPE`."""
    if is_cuda() and tl.bfloat16 == TYPE:
        values = round_to_bfloat16(values)
    else:
        values = values.to(TYPE).to(tl.float32)
    return values
