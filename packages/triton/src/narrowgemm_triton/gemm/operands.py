"""How the general GEMM reads an operand.

Each scale splits into a part that its elements carry exactly into the matrix unit, as a rule its power of two, and a
remainder that multiplies the accumulator. The matrix unit so sees products of nearly their true size, and overflows
only where they do.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..device.elements import decode, unpack_nibbles
from ..device.tiles import Strided, addresses

MX_BLOCK = tl.constexpr(32)


class Parts(NamedTuple):
    """An operand's tensors: each a `Strided`, or None. `columns` counts those of `data`."""

    data: Any
    scale: Any
    zero_point: Any
    global_scale: Any
    columns: Any


class Rows(NamedTuple):
    """Rows of one of an operand's matrices, which all exist and have `K` elements."""

    parts: Any
    matrix: Any
    index: Any
    K: Any


@triton.jit
def _power_of_two(scale: tl.tensor) -> tl.tensor:
    exponent = scale.to(tl.int32, bitcast=True) & 0x7F800000
    return tl.maximum(exponent, 0x00800000).to(tl.float32, bitcast=True)


@triton.jit
def _without_power_of_two(scale: tl.tensor) -> tl.tensor:
    """Exact. The power's reciprocal could be subnormal, but twice that cannot."""
    twice_reciprocal = 0x7F800000 - _power_of_two(scale).to(tl.int32, bitcast=True)
    return scale * twice_reciprocal.to(tl.float32, bitcast=True) * 0.5


@triton.jit
def load_data(rows: Rows, k: tl.tensor, FORMAT: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """A K tile as it is stored, with zeros past K."""
    COLUMNS: tl.constexpr = BK // FORMAT.per_byte
    columns = k // BK * COLUMNS + tl.arange(0, COLUMNS).to(tl.int64)
    inside = (columns < rows.parts.columns)[None, :]
    return tl.load(addresses(rows.parts.data, rows.matrix, rows.index, columns), inside, 0)


@triton.jit
def _load_per_run(
    part: Strided, rows: Rows, k: tl.tensor, FORMAT: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """[rows, RUNS] stored scales or zero points, for runs of elements from `k` on. Those past K repeat the last."""
    if FORMAT.block_columns == 0:
        groups = tl.zeros((RUNS,), tl.int64)
    else:
        groups = tl.minimum(k + tl.arange(0, RUNS).to(tl.int64) * RUN, rows.K - 1) // FORMAT.block_columns
    return tl.load(addresses(part, rows.matrix, rows.index // max(FORMAT.block_rows, 1), groups))


@triton.jit
def _load_global_scale(rows: Rows) -> tl.tensor:
    return tl.load(addresses(rows.parts.global_scale, rows.matrix, rows.index, tl.arange(0, 1)))


@triton.jit
def load_exponents(rows: Rows, k: tl.tensor, FORMAT: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """Each MX block's power of two, as the e8m0 that a scaled matrix instruction takes."""
    WHOLE_TILE: tl.constexpr = FORMAT.block_columns % BK == 0
    codes = _load_per_run(rows.parts.scale, rows, k, FORMAT, 1 if WHOLE_TILE else BK // MX_BLOCK, MX_BLOCK)
    if FORMAT.scale != "e8m0":
        codes = (_power_of_two(decode(codes, FORMAT.scale)).to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    return codes.broadcast_to(codes.shape[0], BK // MX_BLOCK)


@triton.jit
def load_values(
    rows: Rows, k: tl.tensor, FORMAT: tl.constexpr, CARRIED: tl.constexpr, DOT: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """A K tile in the type `DOT`, times the `CARRIED` part of its scales: "whole", "power" or "none"."""
    tile = load_data(rows, k, FORMAT, BK)
    if tl.int8 == DOT:
        tile = tile.to(tl.int8, bitcast=True)
    elif FORMAT.scale != "none":
        LOWEST_BIT: tl.constexpr = FORMAT.block_columns & -FORMAT.block_columns
        RUN: tl.constexpr = BK if LOWEST_BIT == 0 else min(BK, LOWEST_BIT)
        if FORMAT.per_byte == 2:
            tile = unpack_nibbles(tile)
        runs = decode(tile, FORMAT.element).reshape(tile.shape[0], BK // RUN, RUN)
        if rows.parts.zero_point is not None:
            # Past K this leaves values that are not zero, but the other operand has no zero point.
            runs -= _load_per_run(rows.parts.zero_point, rows, k, FORMAT, BK // RUN, RUN).to(tl.float32)[:, :, None]
        if CARRIED != "none":
            scale = decode(_load_per_run(rows.parts.scale, rows, k, FORMAT, BK // RUN, RUN), FORMAT.scale)
            if CARRIED == "power":
                scale = _power_of_two(scale)
            if rows.parts.global_scale is not None and tl.float16 != DOT:
                scale *= _power_of_two(_load_global_scale(rows))
            runs *= scale[:, :, None]
        tile = runs.reshape(tile.shape[0], BK).to(DOT)
    return tile


@triton.jit
def remainder(rows: Rows, k: tl.tensor, FORMAT: tl.constexpr, CARRIED: tl.constexpr, DOT: tl.constexpr) -> tl.tensor:
    """[rows]: the part of each row's scale at `k` that its elements do not carry."""
    if rows.parts.global_scale is not None:
        scale = _load_global_scale(rows)
        if tl.float16 != DOT:
            scale = _without_power_of_two(scale)
    elif CARRIED == "whole":
        scale = tl.full((rows.index.shape[0], 1), 1.0, tl.float32)
    else:
        scale = decode(_load_per_run(rows.parts.scale, rows, k, FORMAT, 1, 1), FORMAT.scale)
        if CARRIED == "power":
            scale = _without_power_of_two(scale)
    return scale.reshape(rows.index.shape[0])
