"""A formula for each config's time in microseconds. It only has to rank them.

A main loop is as slow as the slowest of its limits: arithmetic, the L2 and memory. Fixed costs come on top. The
constants were fitted to times on an H100 SXM; docs/hopper.md says how well they choose.
"""

from functools import cache
from itertools import count
from typing import NamedTuple

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div

from .configs import Decode, DecodeTile, Prefill, PrefillTile
from .tiles import SHARED_BYTES, stage_bytes
from .traits import K_TILE, WARPGROUP_ROWS, Traits

_MEMORY_BYTES = 3.0e6  # in a microsecond, for the whole GPU
_L2_BYTES = 83e3  # in a microsecond, for one SM while all of them load
_MOST_RESIDENT = 4  # decode blocks that an SM's registers hold

# A cluster lies within one GPC. These sizes fit where an H100 SXM's clusters start a second wave. Its other SMs stand
# in pairs.
_GPC_SMS = (18, 18, 16, 16, 16, 16, 16, 8)
_H100_SMS = 132


class Rates(NamedTuple):
    """What one K tile of a tile costs an SM: its arithmetic, and its loads from the L2."""

    arithmetic: float
    loads: float


@cache
def clusters_held(size: int, blocks_per_sm: int, sms: int) -> int:
    """How many clusters are resident at once. Another GPU is taken for an H100 SXM, scaled."""
    if size <= 2:
        return sms * blocks_per_sm // size
    return sum(gpc * blocks_per_sm // size for gpc in _GPC_SMS) * sms // _H100_SMS


def _slowest(a: float, b: float, c: float = 0, d: float = 0) -> float:
    """A smooth maximum: limits that nearly meet cost more than the greatest."""
    combined: float = (a**4 + b**4 + c**4 + d**4) ** 0.25
    return combined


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
        return Rates(arithmetic, stage_bytes(traits, WARPGROUP_ROWS, tile.columns) / _L2_BYTES)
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
    # Blocks to an SM: on average, on the fullest, and at once.
    mean = blocks / sms
    most = next(each for each in count(ceil_div(blocks, sms)) if clusters_held(cluster, each, sms) * cluster >= blocks)
    resident = min(int(SHARED_BYTES / (tile.stages * tile.k_tiles * rates.loads * _L2_BYTES)), _MOST_RESIDENT)
    waves = ceil_div(most, resident)

    # A block waits once in each iteration, and for loads that its stages do not cover.
    alone = 0.78 * rates.arithmetic + (0.33 + 0.35 / tile.stages) / tile.k_tiles
    loop = _slowest(k_tiles * waves * alone, k_tiles * most * rates.arithmetic, k_tiles * mean * rates.loads, streaming)
    # The next kernel's blocks start early only if these leave them half of the room.
    start = 2 + 1.7 * (waves - 1) + 0.65 * (2 * mean > resident)
    reduction = 0.13 * splits if config.clustered else 1.9 * (splits > 1)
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


def with_multicast(time: float, config: Prefill) -> float:
    """Fewer reads of the L2 leave more power for arithmetic, and a cluster takes longer to start."""
    return (0.965 if config.split else 0.975) * time + 1.0
