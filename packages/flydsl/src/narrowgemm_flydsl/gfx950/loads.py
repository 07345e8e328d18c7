"""How each operand of a K tile reaches a wave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import flydsl.expr as fx

from narrowgemm_formats import ceil_div

from ..device.memory import Buffer, Matrix, lds_load, masked
from ..device.tracing import Value, joined
from ..device.work import Work
from ..flydsl_internals import llvm
from ..variants import CHUNK, FRAGMENT, MX_BLOCK, SCALE_ROWS, SLICE, Variant, is_mx

_WAVE_BYTES = 64 * CHUNK  # one wave-wide load
_BANK_BYTES = 256  # once across the 64 banks of LDS
_SCALE_TILE_BYTES = 256  # 32 rows by 256 of K, which fixes the K tile
_SCALE_TILES_PER_LOAD = _WAVE_BYTES // _SCALE_TILE_BYTES
_NON_TEMPORAL = 2  # the `nt` bit of a load's cache policy


class _Stage(NamedTuple):
    """A stage of LDS holds a tile of activations, then preshuffled scales, then A's plain ones. These are addresses."""

    a_scales: int
    w_scales: int
    plain_scales: int
    end: int

    @staticmethod
    def of(variant: Variant) -> "_Stage":
        """Each wave of a partition issues the same number of loads, so some may be idle."""
        config, waves = variant.config, variant.config.partition_waves
        a_tiles = config.m // SCALE_ROWS * is_mx(variant.a)
        a_loads = 0 if variant.plain_scales else ceil_div(a_tiles, _SCALE_TILES_PER_LOAD)
        loads = a_loads + ceil_div(config.n // SCALE_ROWS, _SCALE_TILES_PER_LOAD)
        a_scales = config.m * config.k // variant.a.per_byte
        plain_scales = a_scales + ceil_div(loads, waves) * waves * _WAVE_BYTES
        plain_bytes = ceil_div(a_tiles, waves) * waves * _SCALE_TILE_BYTES * variant.plain_scales
        return _Stage(a_scales, a_scales + a_loads * _WAVE_BYTES, plain_scales, plain_scales + plain_bytes)


def pipeline_bytes(variant: Variant) -> int:
    """Of one partition."""
    return variant.config.buffers * _Stage.of(variant).end


def _stage_address(work: Work, stage: int) -> Value:
    return work.partition * pipeline_bytes(work.variant) + stage * _Stage.of(work.variant).end


class Position(NamedTuple):
    """A K tile. One that is not `wanted` reads as zeros and costs no traffic; only a `last` one can be ragged."""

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

    def copies(self, position: Position, work: Work, address: Value, size: int = CHUNK) -> list[Callable[[], None]]:
        """Straight to LDS, where each load's pieces of `size` bytes lie in the order of the partition's threads."""
        buffer, offsets = self.requests(position)
        wave_bytes = work.variant.wave_size * size
        first, step = address + work.wave * wave_bytes, work.variant.config.partition_waves * wave_bytes
        return [partial(buffer.copy_to_lds, offset, first + i * step, size) for i, offset in enumerate(offsets)]


class Weights:
    """Straight to registers, slice by slice. Preshuffling has made each fragment 1 KiB in lane order."""

    def __init__(self, work: Work) -> None:
        config = work.variant.config
        rows = [work.wave_column // FRAGMENT + j for j in range(config.wave_n // FRAGMENT)]
        starts = range(0, config.k // SLICE * _WAVE_BYTES, _WAVE_BYTES)
        self._stream = _Stream(work.w, starts.stop, [(row, work.lane * CHUNK + s) for s in starts for row in rows])
        self._policy = _NON_TEMPORAL if work.variant.streams_weights else None

    def loads(self, position: Position, registers: list[Value]) -> list[Callable[[], None]]:
        """Each adds its fragment to `registers`."""
        buffer, offsets = self._stream.requests(position)
        return [
            partial(lambda at: registers.append(buffer.load(at, count=4, policy=self._policy)), offset)
            for offset in offsets
        ]


class Activations:
    """A partition's waves copy the tile into LDS, and each reads every fragment back.

    A copy cannot pad rows, so each row's chunks are permuted instead, by an XOR that spreads 16 rows over all banks.
    """

    def __init__(self, work: Work) -> None:
        config = work.variant.config
        self._work, self._row_bytes = work, config.k // work.variant.a.per_byte
        chunks = self._row_bytes // CHUNK
        threads = config.partition_waves * work.variant.wave_size
        thread = work.thread % threads if config.waves_k > 1 else work.thread
        rows = [thread // chunks + first for first in range(0, config.m, threads // chunks)]
        places = [(row, self._permuted(row, thread % chunks)) for row in rows]
        self._stream = _Stream(work.a, self._row_bytes, places)

    def _permuted(self, row: Value, chunk: Value) -> Value:
        return (chunk ^ (row % FRAGMENT // (_BANK_BYTES // self._row_bytes))) * CHUNK

    def copies(self, position: Position, stage: int) -> list[Callable[[], None]]:
        return self._stream.copies(position, self._work, _stage_address(self._work, stage))

    def read(self, stage: int, k_slice: int, fragment: int) -> Value:
        work, loads = self._work, 2 // self._work.variant.a.per_byte
        chunks = [work.lane_group + 4 * (k_slice * loads + load) for load in range(loads)]
        row = _stage_address(work, stage) + work.lane_row * self._row_bytes
        addresses = [row + self._permuted(work.lane_row, chunk) for chunk in chunks]
        return joined([lds_load(address, fragment * FRAGMENT * self._row_bytes, count=4) for address in addresses])


class ScaleWords(NamedTuple):
    """A word for each pair of fragments: its byte `2 * slice + fragment` is the lane's scale."""

    a: list[Value]
    w: list[Value]


def _permute_bytes(high: Value, low: Value, selectors: Value) -> Value:
    """Byte i of the result is the byte of `high:low` that byte i of `selectors` numbers."""
    operands = [fx.Int32(value).ir_value() for value in (high, low, selectors)]
    return fx.Int32(llvm.call_intrinsic(fx.Int32.ir_type, "llvm.amdgcn.perm", operands, [], []))


class Scales:
    """A wave's load copies four preshuffled tiles of scales into LDS. The waves take A's loads in turn, and then W's.

    Plain scales are copied by words, so that the four which hold a lane's bytes lie together.
    """

    def __init__(self, work: Work) -> None:
        config = work.variant.config
        self._work, self._stage = work, _Stage.of(work.variant)
        self._a_tiles = config.m // SCALE_ROWS * is_mx(work.variant.a)
        loads = (self._stage.plain_scales - self._stage.a_scales) // _WAVE_BYTES
        self._streams = {
            self._stage.a_scales + first * _WAVE_BYTES: self._preshuffled(work.wave + first)
            for first in range(0, loads, config.partition_waves)
        }
        self._plain = None
        if work.variant.plain_scales:
            row, byte = work.lane // 4 + work.lane % 2 * FRAGMENT, work.lane // 2 % 2 * 4
            tiles = [work.wave + first for first in range(0, self._a_tiles, config.partition_waves)]
            self._plain = _Stream(work.a_scale, config.k // MX_BLOCK, [(t * SCALE_ROWS + row, byte) for t in tiles])

    def _preshuffled(self, load: Value) -> _Stream:
        work, a_loads = self._work, (self._stage.w_scales - self._stage.a_scales) // _WAVE_BYTES
        pick = (load < a_loads).select
        matrix = Matrix(*map(pick, vars(work.a_scale).values(), vars(work.w_scale).values()))
        tile = (load - pick(0, a_loads)) * _SCALE_TILES_PER_LOAD + work.lane_group
        byte = masked(tile < pick(self._a_tiles, work.variant.config.n // SCALE_ROWS), work.lane_row * CHUNK)
        return _Stream(matrix, _SCALE_TILE_BYTES, [(tile, byte)])

    def copies(self, position: Position, stage: int) -> list[Callable[[], None]]:
        work, start = self._work, _stage_address(self._work, stage)
        found = [copy for at, stream in self._streams.items() for copy in stream.copies(position, work, start + at)]
        return found + (self._plain.copies(position, work, start + self._stage.plain_scales, 4) if self._plain else [])

    def read(self, stage: int) -> ScaleWords:
        """The result must pass through `gathered`, which waits for it."""
        work, start = self._work, _stage_address(self._work, stage)

        def tiles(address: Value, count: int, words: int | None = None) -> list[Value]:
            return [lds_load(start + address, i * _SCALE_TILE_BYTES, count=words) for i in range(count)]

        if self._plain:
            a = tiles(self._stage.plain_scales + CHUNK * work.lane_row, self._a_tiles, 4)
        else:
            a = tiles(self._stage.a_scales + 4 * work.lane, self._a_tiles)
        w_first = self._stage.w_scales + work.wave_column // SCALE_ROWS * _SCALE_TILE_BYTES
        return ScaleWords(a, tiles(w_first + 4 * work.lane, work.variant.config.wave_n // SCALE_ROWS))

    def gathered(self, words: ScaleWords) -> ScaleWords:
        """Takes the lane's byte from each of four words of plain scales."""
        if not self._plain:
            return words
        ours = self._work.lane_group * 0x0101 + 0x0400
        pairs = [(_permute_bytes(four[3], four[2], ours), _permute_bytes(four[1], four[0], ours)) for four in words.a]
        return words._replace(a=[_permute_bytes(high, low, 0x05040100) for high, low in pairs])

    def inside_k(self, words: ScaleWords, tile: Value) -> ScaleWords:
        """Clears the padding, which may hold the NaN byte; zero data would not cancel that."""
        work = self._work
        k = tile * work.variant.config.k + work.lane_group * MX_BLOCK
        mask = fx.Int32((k + SLICE < work.k).select(-1, (k < work.k).select(0xFFFF, 0)))
        return ScaleWords([word & mask for word in words.a], [word & mask for word in words.w])
