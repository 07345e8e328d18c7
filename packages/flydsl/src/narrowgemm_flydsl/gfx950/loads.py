"""How each operand of a tile of K reaches a wave. Every global load is 16 bytes a lane."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import flydsl.expr as fx

from narrowgemm_formats import ceil_div

from ..parts.memory import Buffer, Matrix, lds_load, masked
from ..parts.tracing import Value, joined
from ..parts.work import Work
from ..variants import CHUNK, FRAGMENT, MX_BLOCK, SCALE_ROWS, SLICE, Variant, is_mx

_WAVE_BYTES = 64 * CHUNK  # one wave-wide load
_BANK_BYTES = 256  # once across the 64 banks of LDS
_SCALE_TILE_BYTES = 256  # 32 rows by 256 of K, which fixes the tile of K


def _activation_bytes(variant: Variant) -> int:
    return variant.config.m * variant.config.k // variant.a.per_byte


def slot_bytes(variant: Variant) -> int:
    """A slot of LDS holds a tile of activations, then one load of scales from each wave."""
    return _activation_bytes(variant) + variant.config.waves * _WAVE_BYTES


class Position(NamedTuple):
    """A tile of K. One that is not `wanted` reads as zeros and costs no traffic; only a `last` one can be ragged."""

    tile: Value
    wanted: Value = None
    last: bool = False


@dataclass(frozen=True)
class _Stream:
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

    def copies(self, position: Position, work: Work, address: int) -> list[Callable[[], None]]:
        """Straight to LDS, where each load's chunks lie in the order of the workgroup's threads."""
        buffer, offsets = self.requests(position)
        first, step = address + work.wave * _WAVE_BYTES, work.variant.threads * CHUNK
        return [partial(buffer.copy_to_lds, offset, first + i * step) for i, offset in enumerate(offsets)]


class Weights:
    """Straight to registers, slice by slice. Preshuffling has made each fragment 1 KiB in lane order."""

    def __init__(self, work: Work) -> None:
        config = work.variant.config
        rows = [work.wave_column // FRAGMENT + j for j in range(config.wave_n // FRAGMENT)]
        starts = range(0, config.k // SLICE * _WAVE_BYTES, _WAVE_BYTES)
        self._stream = _Stream(work.w, starts.stop, [(row, work.lane * CHUNK + s) for s in starts for row in rows])

    def loads(self, position: Position, registers: list[Value]) -> list[Callable[[], None]]:
        """Each adds its fragment to `registers`."""
        buffer, offsets = self._stream.requests(position)
        return [partial(lambda at: registers.append(buffer.load(at, count=4)), offset) for offset in offsets]


class Activations:
    """All waves copy the tile into LDS, and each reads every fragment back.

    A copy cannot pad rows, so each row's chunks are permuted instead, by an XOR that spreads 16 rows over all banks.
    """

    def __init__(self, work: Work) -> None:
        config = work.variant.config
        self._work, self._row_bytes = work, config.k // work.variant.a.per_byte
        chunks = self._row_bytes // CHUNK
        rows = [work.thread // chunks + first for first in range(0, config.m, work.variant.threads // chunks)]
        places = [(row, self._permuted(row, work.thread % chunks)) for row in rows]
        self._stream = _Stream(work.a, self._row_bytes, places)

    def _permuted(self, row: Value, chunk: Value) -> Value:
        return (chunk ^ (row % FRAGMENT // (_BANK_BYTES // self._row_bytes))) * CHUNK

    def copies(self, position: Position, slot: int) -> list[Callable[[], None]]:
        return self._stream.copies(position, self._work, slot * slot_bytes(self._work.variant))

    def read(self, slot: int, k_slice: int, fragment: int) -> Value:
        work, loads = self._work, 2 // self._work.variant.a.per_byte
        chunks = [work.lane_group + 4 * (k_slice * loads + load) for load in range(loads)]
        row = slot * slot_bytes(work.variant) + work.lane_row * self._row_bytes
        addresses = [row + self._permuted(work.lane_row, chunk) for chunk in chunks]
        return joined([lds_load(address, fragment * FRAGMENT * self._row_bytes, count=4) for address in addresses])


class ScaleWords(NamedTuple):
    """A word for each pair of fragments: its byte `2 * slice + fragment` is the lane's scale."""

    a: list[Value]
    w: list[Value]


class Scales:
    """Each wave copies up to four tiles of scales into LDS: the first waves A's, and the next W's."""

    def __init__(self, work: Work) -> None:
        config, each = work.variant.config, _WAVE_BYTES // _SCALE_TILE_BYTES
        self._work, self._a_tiles = work, config.m // SCALE_ROWS * is_mx(work.variant.a)
        self._first_of_w = ceil_div(self._a_tiles, each) * each
        assert self._first_of_w + config.n // SCALE_ROWS <= each * config.waves
        pick = (work.wave < self._first_of_w // each).select
        matrix = Matrix(*map(pick, vars(work.a_scale).values(), vars(work.w_scale).values()))
        tile = work.wave * each + work.lane_group - pick(0, self._first_of_w)
        byte = masked(tile < pick(self._a_tiles, config.n // SCALE_ROWS), work.lane_row * CHUNK)
        self._stream = _Stream(matrix, _SCALE_TILE_BYTES, [(tile, byte)])

    def _address(self, slot: int) -> int:
        return slot * slot_bytes(self._work.variant) + _activation_bytes(self._work.variant)

    def copies(self, position: Position, slot: int) -> list[Callable[[], None]]:
        return self._stream.copies(position, self._work, self._address(slot))

    def read(self, slot: int) -> ScaleWords:
        work = self._work

        def words(first: Value, count: int) -> list[Value]:
            address = self._address(slot) + first * _SCALE_TILE_BYTES + 4 * work.lane
            return [lds_load(address, i * _SCALE_TILE_BYTES) for i in range(count)]

        w_first, w_count = self._first_of_w + work.wave_column // SCALE_ROWS, work.variant.config.wave_n // SCALE_ROWS
        return ScaleWords(words(0, self._a_tiles), words(w_first, w_count))

    def inside_k(self, words: ScaleWords, tile: Value) -> ScaleWords:
        """Clears the padding, which may hold the NaN byte; zero data would not cancel that."""
        work = self._work
        k = tile * work.variant.config.k + work.lane_group * MX_BLOCK
        mask = fx.Int32((k + SLICE < work.k).select(-1, (k < work.k).select(0xFFFF, 0)))
        return ScaleWords([word & mask for word in words.a], [word & mask for word in words.w])
