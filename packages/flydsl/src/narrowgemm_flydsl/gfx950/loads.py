"""How each operand of a tile of K reaches a wave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import flydsl.expr as fx

from ..parts.memory import Buffer, Matrix, lds_load, masked
from ..parts.tracing import Value, joined
from ..parts.work import Work
from ..variants import CHUNK, FRAGMENT, MX_BLOCK, SCALE_ROWS, SLICE

_WAVE_BYTES = 64 * CHUNK  # one wave-wide load
_BANK_BYTES = 256  # once across the 64 banks of LDS


class Position(NamedTuple):
    """A tile of K. One that is not `wanted` reads as zeros and costs no traffic; only a `last` one can be ragged."""

    tile: Value
    wanted: Value = None
    last: bool = False


@dataclass(frozen=True)
class Stream:
    """A lane's loads from each tile of a matrix, as (row, byte within the tile)."""

    matrix: Matrix
    tile_bytes: int
    places: Sequence[tuple[Value, Value]]

    def requests(self, position: Position) -> tuple[Buffer, list[Value]]:
        start = position.tile * self.tile_bytes
        offsets = [row * self.matrix.stride + byte for row, byte in self.places]
        if position.last:
            inside = [start + byte < self.matrix.width for _, byte in self.places]
            offsets = list(map(masked, inside, offsets))
        return self.matrix.buffer(start, position.wanted), offsets

    def loads(self, position: Position, count: int | None = None) -> list[Callable[[], Value]]:
        buffer, offsets = self.requests(position)
        return [partial(buffer.load, offset, count=count) for offset in offsets]


def weights(work: Work) -> Stream:
    """Slice by slice, fragment by fragment. Preshuffling has made each fragment 1 KiB in lane order."""
    config = work.variant.config
    slices, first = config.k // SLICE, work.wave_column // FRAGMENT
    places = [
        (first + j, work.lane * CHUNK + s * _WAVE_BYTES)
        for s in range(slices)
        for j in range(config.wave_n // FRAGMENT)
    ]
    return Stream(work.w, slices * _WAVE_BYTES, places)


def scales(work: Work, matrix: Matrix, first_row: Value, rows: int) -> Stream:
    """A word for each pair of fragments: its byte `2 * slice + fragment` is the lane's scale."""
    return Stream(matrix, 4 * 64, [(first_row // SCALE_ROWS + i, work.lane * 4) for i in range(rows // SCALE_ROWS)])


def scales_inside_k(work: Work, tile: Value) -> Value:
    """A mask for scale words. Their padding may hold the NaN byte, which zero data would not cancel."""
    k = tile * work.variant.config.k + work.lane_group * MX_BLOCK
    return fx.Int32((k + SLICE < work.k).select(-1, (k < work.k).select(0xFFFF, 0)))


class Activations:
    """All waves copy the tile straight into a slot of LDS, and each reads every fragment back.

    A copy cannot pad rows, so each row's chunks are permuted instead, by an XOR that spreads 16 rows over all banks.
    """

    def __init__(self, work: Work) -> None:
        config = work.variant.config
        self._work, self._row_bytes = work, config.k // work.variant.a.per_byte
        self._slot_bytes, chunks = config.m * self._row_bytes, self._row_bytes // CHUNK
        rows = [work.thread // chunks + first for first in range(0, config.m, work.variant.threads // chunks)]
        places = [(row, self._permuted(row, work.thread % chunks)) for row in rows]
        self._stream = Stream(work.a, self._row_bytes, places)

    def _permuted(self, row: Value, chunk: Value) -> Value:
        return (chunk ^ (row % FRAGMENT // (_BANK_BYTES // self._row_bytes))) * CHUNK

    def copies(self, position: Position, slot: int) -> list[Callable[[], None]]:
        buffer, offsets = self._stream.requests(position)
        first, step = slot * self._slot_bytes + self._work.wave * _WAVE_BYTES, self._work.variant.threads * CHUNK
        return [partial(buffer.copy_to_lds, offset, first + i * step) for i, offset in enumerate(offsets)]

    def read(self, slot: int, k_slice: int, fragment: int) -> Value:
        work, loads = self._work, 2 // self._work.variant.a.per_byte
        chunks = [work.lane_group + 4 * (k_slice * loads + load) for load in range(loads)]
        lane = [work.lane_row * self._row_bytes + self._permuted(work.lane_row, chunk) for chunk in chunks]
        offset = fragment * FRAGMENT * self._row_bytes
        return joined([lds_load(slot * self._slot_bytes + address, offset, count=4) for address in lane])
