"""The weighted sum of each token's expert outputs."""

import triton
import triton.language as tl

from ..device.pdl import grid_dependency_wait
from ..device.slots import Routing, expert_of
from ..device.tiles import Strided


@triton.jit
def combine(
    y: Strided, weights: Strided, out: Strided, routing: Routing, positions: tl.tensor, H: tl.tensor,
    TOP_K: tl.constexpr, IN_FLIGHT: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for some columns of one token. Either `routing` or `positions` is None."""
    across = tl.cdiv(H, COLUMNS)
    token = (tl.program_id(0) // across).to(tl.int64)
    columns = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    accumulator = tl.zeros((COLUMNS,), tl.float32)
    grid_dependency_wait(PDL)
    for first in range(0, TOP_K, IN_FLIGHT):
        rows: tl.tuple = ()
        factors: tl.tuple = ()
        for i in tl.static_range(IN_FLIGHT):
            slot, exists = token * TOP_K + first + i, first + i < TOP_K
            if positions is None:
                row, kept = slot, expert_of(routing, slot, exists) < routing.experts
            else:
                row = tl.load(positions + slot, exists, -1).to(tl.int64)
                kept = row >= 0
            rows += (tl.load(y.base + row * y.strides[0] + columns * y.strides[1], kept & (columns < H), 0),)
            if weights is not None:
                weight = tl.load(
                    weights.base + token * weights.strides[0] + (first + i) * weights.strides[1], exists, 0
                )
                factors += (tl.where(kept, weight.to(tl.float32), 0.0),)
        for i in tl.static_range(IN_FLIGHT):
            if weights is None:
                accumulator += rows[i].to(tl.float32)
            else:
                accumulator += rows[i].to(tl.float32) * factors[i]
    tl.store(out.base + token * out.strides[0] + columns * out.strides[1], accumulator, columns < H)
