"""The finite list of tiles for each pair of formats, with depths that follow from shared memory."""

from functools import cache

from narrowgemm_formats import ceil_div

from .configs import DecodeTile, PrefillTile
from .traits import K_TILE, WARPGROUP_ROWS, Traits

SHARED_BYTES = 227 * 1024 - 640  # what one block may have, less its barriers
_PREFILL_BYTES = 227 * 1024 - 1024 - 512  # less the pipeline's barriers and the warps' arguments


def stage_bytes(traits: Traits, rows: int, columns: int) -> int:
    """One K tile of both operands."""
    return rows * traits.a_row_bytes + columns * K_TILE * traits.b_bytes


def _decode_tile(traits: Traits, columns: int, k_tiles: int, blocks_per_sm: int, swapped: bool = False) -> DecodeTile:
    stages = (SHARED_BYTES // blocks_per_sm - 1024) // (k_tiles * stage_bytes(traits, WARPGROUP_ROWS, columns))
    return DecodeTile(columns, k_tiles, max(2, min(stages, 16 // k_tiles)), swapped)


def _prefill_tile(traits: Traits, columns: int, loop: str, k_tiles: int, swapped: bool = False) -> PrefillTile:
    """Output buffers come before stages, once there are enough stages to cover a load's latency."""
    wanted = 3 if traits.b_bytes == 2 and columns > 128 else 4 if columns > 128 else 5
    sizes = (64,) if swapped else [size for size in (64, 32, 16) if size <= columns and -columns % size <= 16]
    stagings = [(buffers, size) for size in sizes for buffers in (ceil_div(columns, size), 2, 1)]
    for buffers, staged in stagings:
        stages = (_PREFILL_BYTES - 4 * buffers * staged * WARPGROUP_ROWS) // stage_bytes(
            traits, 2 * WARPGROUP_ROWS, columns
        )
        if stages >= wanted and ceil_div(columns, staged) % buffers == 0:
            break
    return PrefillTile(columns, loop, k_tiles, min(stages, 8), buffers, staged, swapped)


@cache
def decode_tiles(traits: Traits) -> tuple[DecodeTile, ...]:
    """By columns, K tiles in a stage, and blocks to an SM. More blocks with fewer stages tend to start sooner."""
    blocks = 3 if traits.packed else 2
    shapes = [(columns, *depth) for columns in (8, 16) for depth in ((4, blocks), (2, blocks + 1))]
    wide = [(64, 4, 1 if traits.a_is_direct else 2), (64, 2, 2)]
    shapes += [(32, 4, 2), (32, 2, 3), *[(64, 2, 3)] * traits.swaps]  # a gate cannot take a swapped tile
    tiles = [_decode_tile(traits, *shape) for shape in shapes]
    tiles += [_decode_tile(traits, *shape, traits.swaps) for shape in wide]
    if traits.b_bytes == 1 and traits.partials == 1:
        tiles.append(_decode_tile(traits, 128, 2, 2 if traits.packed else 1, traits.swaps))
    return tuple(tiles)


def _scaled_tiles(traits: Traits) -> list[PrefillTile]:
    swapped = traits.swaps
    scaling = traits.for_tile(128, swapped).columns
    if scaling.place == "mainloop" and not scaling.per_span:  # a scale for each column takes registers too
        widths: dict[str, tuple[int, ...]] = {"stepwise": (80,)}
    elif traits.a_is_direct:
        widths = {"leapfrog": (64, 96, 128), "stepwise": (160, 192, 256)}
    else:
        widths = {"stepwise": (80, 128, 144, 192, 256) if traits.b_bytes == 1 else (64, 80, 96, 128, 144, 256)}
    return [_prefill_tile(traits, columns, loop, 1, swapped) for loop, some in widths.items() for columns in some]


def _promoted_tiles(traits: Traits) -> list[PrefillTile]:
    widths = (80, 128, 144, 192) if traits.packed else (80, 96, 128, 144, 160, 208)
    tiles = [_prefill_tile(traits, columns, "promoted", 4) for columns in widths]
    tiles += [] if traits.packed else [_prefill_tile(traits, 192, "promoted", 4, swapped=True)]
    return [*tiles, _prefill_tile(traits, 256, "turns", 2), _prefill_tile(traits, 256, "direct", 4)]


@cache
def prefill_tiles(traits: Traits) -> tuple[PrefillTile, ...]:
    """A width that is no power of two fits an M just past one, or fills the GPU's last wave."""
    if traits.accumulation == "scaled":
        tiles = _scaled_tiles(traits)
    elif traits.accumulation == "promoted":
        tiles = _promoted_tiles(traits)
    elif traits.b_bytes == 1:
        tiles = [_prefill_tile(traits, columns, "direct", 4, columns == 192) for columns in (80, 128, 144, 192, 256)]
    else:
        tiles = [_prefill_tile(traits, columns, "direct", 2) for columns in (64, 80, 128, 144, 192, 256)]
    return tuple(tile for tile in tiles if tile.stages >= 3)
