"""The legal configs for a grouped GEMM, best guess first.

The host knows only how many tokens a matrix typically has. Sorted or masked tokens go to the persistent kernel at any
count, in tiles as narrow as 8. Unsorted slots go to the decode kernel, a block for each.
"""

import math
from functools import cache, lru_cache

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div

from .configs import Config, Decode, DecodeTile, Prefill, PrefillTile
from .heuristics import LARGEST_CLUSTER
from .tiles import prefill_tiles, stage_bytes
from .traits import K_TILE, SPAN, WARPGROUP_ROWS, Traits

_SM_BYTES = 228 * 1024
_BLOCK_BYTES = 3 * 1024 + 256  # beside its stages: the driver's, the barriers', padding, and the warps' arguments
_MOST_STAGES = 16
_NARROW = (8, 16, 32)  # two blocks of these share an SM, and one's epilogue hides behind the other's main loop

_MEMORY_BYTES_PER_CLOCK = 15  # an SM's share: 13 on an H100 and 18 on an H200
_SLOT_BLOCKS_PER_SM = 2
_SHORT_K = 512  # up to here the epilogue rules, and a swapped tile runs all of it for a last few tokens


def _copies_token_scales(traits: Traits) -> bool:
    """cp.async moves no fewer than 4 bytes, so other scales are left to the consumers."""
    columns = traits.columns
    by_token = traits.scales_each_token or (columns.place == "epilogue" and columns.block > 0)
    return by_token and columns.stored_as == "float32"


def _persistent_tile(traits: Traits, columns: int, loop: str, k_tiles: int) -> PrefillTile:
    """Each pass of the epilogue has a staging buffer of its own, but the narrowest tiles store too little for one."""
    blocks, staged = 2 if columns in _NARROW else 1, min(columns, 32 if columns % 64 else 64)
    buffers = 0 if columns < 32 else ceil_div(columns, staged) if columns < 192 else 1
    scale_bytes = 4 * columns * _copies_token_scales(traits)
    room = _SM_BYTES // blocks - _BLOCK_BYTES - 4 * buffers * staged * WARPGROUP_ROWS - 2 * scale_bytes
    stages = min(room // (stage_bytes(traits, 2 * WARPGROUP_ROWS, columns) + scale_bytes), _MOST_STAGES)
    return PrefillTile(
        columns, loop, k_tiles, stages, buffers, staged, blocks_per_sm=blocks, token_scales=scale_bytes > 0
    )


@cache
def persistent_tiles(traits: Traits) -> tuple[PrefillTile, ...]:
    """144 holds nearly all groups that average 128, and two of it those that average 256."""
    if traits.accumulation == "scaled":
        # A consumer that loads each token's scales itself has no registers for a wide tile.
        # Where tiles can be swapped, those serve more tokens better.
        narrow_only = traits.scales_each_token and not _copies_token_scales(traits)
        wide = () if narrow_only else (96, 144) if traits.swaps else (96, 144, 160)
        loops = dict.fromkeys((*_NARROW, 64), "leapfrog" if traits.a_is_direct else "stepwise")
        loops |= dict.fromkeys(wide, "stepwise")
        tiles = [_persistent_tile(traits, width, loop, 1) for width, loop in loops.items()]
        if traits.swaps and not traits.for_tile(SPAN, swapped=True).scales_each_token:
            tiles += [tile for tile in prefill_tiles(traits) if tile.columns % SPAN == 0]
    else:
        widths = (*_NARROW, 64, 96, 144, 160) + (192,) * (traits.accumulation == "direct")
        tiles = [_persistent_tile(traits, width, traits.accumulation, 4 // traits.b_bytes) for width in widths]
    return tuple(tile for tile in tiles if tile.stages >= max(3, tile.k_tiles))


def _expected_tiles(tokens: int, columns: int) -> float:
    """Of a matrix that has any. Its count is taken to vary by its root, and no routing is more even than that."""
    spread = 1.25 * math.sqrt(2 * tokens)
    return 1 + sum(math.erfc((edge + 0.5 - tokens) / spread) / 2 for edge in range(columns, 2 * tokens + 32, columns))


def _clocks(tile: PrefillTile, tokens: int, traits: Traits) -> float:
    """For a K tile of 128 rows and a matrix's tokens. Its weights come from memory once, and each tile multiplies."""
    if tile.swapped:  # a tile with tokens for one warpgroup alone takes two thirds of the time
        tiles = (_expected_tiles(tokens, tile.tokens) + _expected_tiles(tokens, WARPGROUP_ROWS)) / 3
        computing = tiles * (500 + 20_000 / tile.columns)
    else:
        column = 4 * traits.b_bytes + 1.3 * traits.scales_each_token
        multiplying = column * tile.columns + (150 if tile.blocks_per_sm == 1 else 0)
        dequantizing = 200 + 150 * traits.b_bytes * (not traits.a_is_direct)
        computing = _expected_tiles(tokens, tile.columns) * max(multiplying, dequantizing + 2 * tile.columns)
    return math.hypot(computing, 2 * WARPGROUP_ROWS * traits.a_row_bytes / _MEMORY_BYTES_PER_CLOCK)


@lru_cache(maxsize=1024)
def _ranked_tiles(traits: Traits, tokens: int) -> list[PrefillTile]:
    return sorted(persistent_tiles(traits), key=lambda tile: _clocks(tile, tokens, traits))


def _persistent(problem: GemmProblem, traits: Traits) -> list[Config]:
    tokens = min(problem.scheduler.typical_rows or ceil_div(problem.m, problem.batch), 4096)
    swaps = problem.k > _SHORT_K and tokens > _NARROW[-1]
    tiles = sorted(_ranked_tiles(traits, tokens), key=lambda tile: tile.swapped and not swaps)
    return [Prefill(tile, tile.blocks_per_sm * problem.target.compute_units) for tile in tiles]


@cache
def slot_tiles(traits: Traits) -> tuple[DecodeTile, ...]:
    """Small stages let all of a short K's many blocks be resident at once."""
    return DecodeTile(8, 2, 2), DecodeTile(8, 4, 2)


def _by_slot(problem: GemmProblem, traits: Traits) -> list[Config]:
    """K is split until the GPU has two blocks for each SM. Each asks the L2 for its weights before it may start."""
    blocks = problem.m * ceil_div(problem.n, WARPGROUP_ROWS)
    wanted = max(1, _SLOT_BLOCKS_PER_SM * problem.target.compute_units // blocks)
    configs = [
        Decode(tile, splits, ceil_div(problem.k, K_TILE), clustered=splits > 1)
        for tile in slot_tiles(traits)
        for splits in (1, 2, 3, 4, 6, LARGEST_CLUSTER)
        if splits <= tile.iterations(problem) and (splits == 1 or not problem.batch_invariant)
        if not problem.batch_invariant or traits.accumulation != "promoted" or tile.k_tiles == 4
    ]

    def misfit(config: Decode) -> tuple[float, bool]:
        long = config.splits == 1 and problem.k > 8 * K_TILE
        return abs(math.log(config.splits / wanted)), (config.tile.k_tiles == 4) != long

    return [*sorted(configs, key=misfit)]


def ranked(problem: GemmProblem, traits: Traits) -> list[Config]:
    return _by_slot(problem, traits) if problem.scheduler.slots else _persistent(problem, traits)
