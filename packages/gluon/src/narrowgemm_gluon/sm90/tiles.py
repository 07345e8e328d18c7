"""The finite list of tiles that each mode ships, with depths that follow from shared memory."""

from functools import cache

from .configs import DecodeTile, PrefillTile
from .modes import Mode
from .strips import STEP, STRIP

SHARED_BYTES = 227 * 1024 - 640  # what one block may have, less its barriers
_WIDTHS = (128, 160, 192, 256)


def stage_bytes(mode: Mode, rows: int, columns: int) -> int:
    """One step of both operands."""
    return rows * mode.left_step_bytes + columns * STEP * mode.right_bytes


def _decode_tile(mode: Mode, columns: int, steps: int, blocks_per_processor: int, swapped: bool = False) -> DecodeTile:
    stages = (SHARED_BYTES // blocks_per_processor - 1024) // (steps * stage_bytes(mode, STRIP, columns))
    return DecodeTile(columns, steps, max(2, min(stages, 16 // steps)), swapped)


def _prefill_tile(mode: Mode, columns: int, loop: str, steps: int, swapped: bool = False) -> PrefillTile:
    """Output buffers come before stages, once there are enough stages to cover a load's latency."""
    stagings = [(buffers, staged) for staged in (64, 32) for buffers in (columns // staged, 2, 1)]
    for buffers, staged in stagings:
        stages = (SHARED_BYTES - 2 * buffers * staged * STRIP * 2) // stage_bytes(mode, 2 * STRIP, columns)
        if stages >= (3 if mode.right_bytes == 2 else 4) and columns % (buffers * staged) == 0:
            break
    return PrefillTile(columns, loop, steps, min(stages, 7 if columns < 192 else 4), buffers, staged, swapped)


def _swaps(mode: Mode) -> bool:
    """A scale for each token is cheap along the rows, where a thread has two, and dear along the columns."""
    return not mode.left_in_registers and mode.columns.place == "step"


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


@cache
def prefill_tiles(mode: Mode) -> tuple[PrefillTile, ...]:
    if mode.summing == "stepwise":
        swapped = _swaps(mode)
        scaling = mode.for_tile(256, swapped).columns
        widths = _WIDTHS if scaling.place != "step" else (128, 256) if scaling.uniform else (128,)
        tiles = [_prefill_tile(mode, columns, "stepwise", 1, swapped) for columns in widths]
    elif mode.summing == "short":
        tiles = [_prefill_tile(mode, columns, "promoted", 4) for columns in (128, 160, 192)[: 2 + mode.packed]]
        tiles += [] if mode.packed else [_prefill_tile(mode, 192, "turns", 2, swapped=True)]
        tiles += [] if mode.packed else [_prefill_tile(mode, 256, "stepwise", 1)]
        tiles += [_prefill_tile(mode, 256, "turns", 2), _prefill_tile(mode, 256, "direct", 4)]
    elif mode.right_bytes == 1:
        tiles = [_prefill_tile(mode, columns, "direct", 4, columns == 192) for columns in _WIDTHS]
    else:
        tiles = [_prefill_tile(mode, columns, "direct", 2) for columns in _WIDTHS]
    return tuple(tile for tile in tiles if tile.stages >= 3)
