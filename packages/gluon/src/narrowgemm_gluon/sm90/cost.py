"""A formula for each config's time in microseconds. It only has to rank them.

A main loop is as slow as the slowest of its limits: arithmetic, the L2 and memory. Fixed costs come on top. The
constants were fitted to times on an H100 SXM and an H200; docs/hopper.md says how well they choose.
"""

from functools import cache
from math import hypot, sqrt
from typing import NamedTuple

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div

from .configs import Decode, DecodeTile, Prefill, PrefillTile
from .tiles import SHARED_BYTES, stage_bytes
from .traits import K_TILE, WARPGROUP_ROWS, Traits

_MEMORY_BYTES = 3.0e6  # in a microsecond, for the whole GPU
_L2_BYTES = 100e3  # in a microsecond, for one SM while all of them load

# A cluster lies within one GPC. These sizes fit where an H100 SXM's clusters start a second wave. Its other SMs stand
# in pairs.
_GPC_SMS = (18, 18, 16, 16, 16, 16, 16, 8)
_H100_SMS = 132


class Rates(NamedTuple):
    """What one K tile of a tile costs an SM: its arithmetic, and its loads from the L2. `resident` blocks fit."""

    arithmetic: float
    loads: float
    resident: int = 1


@cache
def clusters_held(size: int, blocks_per_sm: int, sms: int) -> int:
    """How many clusters are resident at once. Another GPU is taken for an H100 SXM, scaled."""
    if size <= 2:
        return sms * blocks_per_sm // size
    return sum(gpc * blocks_per_sm // size for gpc in _GPC_SMS) * sms // _H100_SMS


def _slowest(a: float, b: float, c: float = 0, d: float = 0) -> float:
    """A smooth maximum: limits that nearly meet cost more than the greatest."""
    return sqrt(hypot(a * a, b * b, c * c, d * d))


def _dequantization(traits: Traits) -> float:
    """Of a warpgroup's K tile."""
    if traits.packed:
        return 0.09 if traits.b_bytes == 1 else 0.13
    return 0 if traits.a_is_direct else 0.26


def rates(tile: DecodeTile | PrefillTile, traits: Traits) -> Rates:
    scaling = traits.rows if tile.swapped else traits.columns
    column_scales = 0.0018 * (scaling.place == "mainloop" and not scaling.per_span)
    if isinstance(tile, DecodeTile):
        promotion = 0.00068 * traits.partials * (traits.accumulation == "scaled")
        arithmetic = _dequantization(traits) + tile.columns * (0.00023 * traits.b_bytes + promotion + column_scales)
        size = stage_bytes(traits, WARPGROUP_ROWS, tile.columns)
        by_registers = 2 if promotion and tile.k_tiles * traits.b_bytes == 8 else 4  # a stage's operands are all held
        return Rates(
            arithmetic, size / _L2_BYTES, min(SHARED_BYTES // (tile.stages * tile.k_tiles * size), by_registers)
        )
    promotion = 0.00066 * traits.partials / tile.k_tiles * (tile.loop != "direct")
    arithmetic = 1.6 * _dequantization(traits) + tile.columns * (0.0017 * traits.b_bytes + promotion + column_scales)
    return Rates(arithmetic, stage_bytes(traits, 2 * WARPGROUP_ROWS, tile.columns) / _L2_BYTES)


def streaming_time(problem: GemmProblem, traits: Traits) -> float:
    """To read the weight from memory."""
    return problem.w.data.shape[0] * problem.n * problem.k * traits.a_row_bytes / K_TILE / _MEMORY_BYTES


def decode_time(config: Decode, tiles: int, iterations: int, rates: Rates, streaming: float, sms: int) -> float:
    tile, splits = config.tile, config.splits
    blocks, cluster = tiles * splits, splits if config.clustered else 1
    k_tiles = ceil_div(iterations, splits) * tile.k_tiles
    mean, most = blocks / sms, ceil_div(blocks, sms)  # blocks to an SM: on average, and on the fullest
    while clusters_held(cluster, most, sms) * cluster < blocks:
        most += 1
    waves = ceil_div(most, rates.resident)

    # A block waits once in each iteration, and for loads that its stages do not cover.
    alone = 0.78 * rates.arithmetic + (0.33 + 0.35 / tile.stages) / tile.k_tiles
    loop = _slowest(k_tiles * waves * alone, k_tiles * most * rates.arithmetic, k_tiles * mean * rates.loads, streaming)
    # The next kernel's blocks start early only if these leave them half of the room.
    start = 2 + 1.7 * (waves - 1) + 0.3 * (2 * mean > rates.resident)
    reduction = 0.13 * splits if config.clustered else 1.2 * (splits > 1)
    return start + loop + reduction + 0.013 * most * tile.columns


def prefill_time(config: Prefill, tiles: int, iterations: int, rates: Rates, streaming: float, sms: int) -> float:
    tile, blocks, split = config.tile, config.blocks, config.split
    whole = ceil_div(tiles - split, blocks)
    k_tiles = (whole * iterations + ceil_div(split * iterations, blocks)) * tile.k_tiles
    busy = min(1, (blocks if split else tiles / whole) / sms)
    loop = _slowest(k_tiles * rates.arithmetic, k_tiles * busy * rates.loads, streaming)
    epilogues = 0.01 * tile.columns * (whole + ceil_div(split, blocks))
    if not split:
        return 3.6 + loop + epilogues
    # Blocks that split tiles unevenly are at different K, and no longer share their reads of the L2.
    reduction = 1.3 + 0.0064 * tile.columns * ceil_div(blocks, split) + 3.1 * (blocks % split > 0)
    return 3.6 + loop + epilogues + reduction


def with_multicast(time: float) -> float:
    """Fewer reads of the L2 leave more power for arithmetic, and a cluster takes longer to start."""
    return 0.978 * time + 0.8
