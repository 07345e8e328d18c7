"""The finite list of tiles that each mode ships, with depths that follow from shared memory."""

from functools import cache

from narrowgemm_formats import ceil_div

from .configs import DecodeTile, PrefillTile
from .modes import Mode
from .strips import STEP, STRIP

SHARED_BYTES = 227 * 1024 - 640  # what one block may have, less its barriers
_PREFILL_BYTES = 227 * 1024 - 1024 - 512  # less the ring's barriers and the warps' arguments


def stage_bytes(mode: Mode, rows: int, columns: int) -> int:
    """One step of both operands."""
    return rows * mode.left_step_bytes + columns * STEP * mode.right_bytes


def _decode_tile(mode: Mode, columns: int, steps: int, blocks_per_processor: int, swapped: bool = False) -> DecodeTile:
    stages = (SHARED_BYTES // blocks_per_processor - 1024) // (steps * stage_bytes(mode, STRIP, columns))
    return DecodeTile(columns, steps, max(2, min(stages, 16 // steps)), swapped)


def _prefill_tile(mode: Mode, columns: int, loop: str, steps: int, swapped: bool = False) -> PrefillTile:
    """Output buffers come before stages, once there are enough stages to cover a load's latency."""
    wanted = 3 if mode.right_bytes == 2 and columns > 128 else 4 if columns > 128 else 5
    sizes = (64,) if swapped else [size for size in (64, 32, 16) if size <= columns and -columns % size <= 16]
    stagings = [(buffers, size) for size in sizes for buffers in (ceil_div(columns, size), 2, 1)]
    for buffers, staged in stagings:
        stages = (_PREFILL_BYTES - 4 * buffers * staged * STRIP) // stage_bytes(mode, 2 * STRIP, columns)
        if stages >= wanted and ceil_div(columns, staged) % buffers == 0:
            break
    return PrefillTile(columns, loop, steps, min(stages, 8), buffers, staged, swapped)


def _swaps(mode: Mode) -> bool:
    """A scale for each token is cheap along the rows, where a thread has two, and dear along the columns."""
    return mode.left_is_direct and mode.columns.place == "step"


@cache
def decode_tiles(mode: Mode) -> tuple[DecodeTile, ...]:
    tiles = [_decode_tile(mode, *shape) for shape in ((8, 4, 2), (16, 4, 2), (32, 4, 2), (64, 4, 2), (64, 2, 2))]
    if mode.right_bytes == 1 and not mode.packed:
        tiles.append(_decode_tile(mode, 64, 4, 1))
        tiles.append(_decode_tile(mode, 128, 2, 1, _swaps(mode)))
    elif mode.right_bytes == 1:
        tiles.append(_decode_tile(mode, 128, 2, 2))
    if mode.packed:
        tiles.append(_decode_tile(mode, 16, 2, 3))
    return tuple(tiles)


def _scaled_tiles(mode: Mode) -> list[PrefillTile]:
    swapped = _swaps(mode)
    scaling = mode.for_tile(128, swapped).columns
    if scaling.place == "step" and not scaling.spanned:  # a scale for each column takes registers too
        widths: dict[str, tuple[int, ...]] = {"stepwise": (80, 128)}
    elif mode.left_is_direct:
        widths = {"leapfrog": (64, 96, 128), "stepwise": (160, 192, 256)}
    else:
        widths = {"stepwise": (80, 128, 144, 192, 256) if mode.right_bytes == 1 else (64, 80, 96, 128, 144, 256)}
    return [_prefill_tile(mode, columns, loop, 1, swapped) for loop, some in widths.items() for columns in some]


def _promoted_tiles(mode: Mode) -> list[PrefillTile]:
    widths = (80, 128, 144, 192) if mode.packed else (80, 96, 128, 144, 160, 208)
    tiles = [_prefill_tile(mode, columns, "promoted", 4) for columns in widths]
    tiles += [] if mode.packed else [_prefill_tile(mode, 192, "promoted", 4, swapped=True)]
    return [*tiles, _prefill_tile(mode, 256, "turns", 2), _prefill_tile(mode, 256, "direct", 4)]


@cache
def prefill_tiles(mode: Mode) -> tuple[PrefillTile, ...]:
    """A width that is no power of two fits an M just past one, or fills the card's last wave."""
    if mode.summing == "stepwise":
        tiles = _scaled_tiles(mode)
    elif mode.summing == "short":
        tiles = _promoted_tiles(mode)
    elif mode.right_bytes == 1:
        tiles = [_prefill_tile(mode, columns, "direct", 4, columns == 192) for columns in (80, 128, 144, 192, 256)]
    else:
        tiles = [_prefill_tile(mode, columns, "direct", 2) for columns in (64, 80, 128, 144, 192, 256)]
    return tuple(tile for tile in tiles if tile.stages >= 3)
