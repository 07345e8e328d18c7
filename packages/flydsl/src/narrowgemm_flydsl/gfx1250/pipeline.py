"""The pipeline of tiles in LDS, and the waves that fill it."""

from dataclasses import dataclass
from typing import Literal

import flydsl.expr as fx

from narrowgemm_formats import ceil_div

from ..device.memory import Matrix, lds_store
from ..device.tracing import Value, excess, least
from ..device.work import Work
from ..variants import CHUNK, FRAGMENT, MX_BLOCK, SCALE_ROWS, SLICE, Variant, is_mx
from .tdm import Transfer

SCALE_SLICE_BYTES = 4 * SCALE_ROWS  # a word for each row


@dataclass(frozen=True)
class Region:
    """Where one operand's `rows` by `width` bytes of a tile lie in a stage."""

    name: Literal["a", "w", "a_scale", "w_scale"]
    start: int
    rows: int
    width: int
    pad: int = 0

    @property
    def pitch(self) -> int:
        return self.width + self.pad

    @property
    def end(self) -> int:
        return self.start + self.rows * self.pitch

    def matrix(self, work: Work) -> Matrix:
        matrix: Matrix = getattr(work, self.name)
        return matrix


def regions(variant: Variant) -> dict[str, Region]:
    """Rows of A are padded by a chunk, which puts a fragment's 16 rows in different banks. The rest is preshuffled."""
    config = variant.config
    a = Region("a", 0, config.m, config.k // variant.a.per_byte, CHUNK)
    found = [a, Region("w", a.end, config.n // FRAGMENT, FRAGMENT * config.k // variant.w.per_byte)]
    scale_width = config.k // SLICE * SCALE_SLICE_BYTES
    if variant.plain_scales:
        found.append(Region("a_scale", found[-1].end, config.m, config.k // MX_BLOCK))
    elif is_mx(variant.a):
        found.append(Region("a_scale", found[-1].end, config.m // SCALE_ROWS, scale_width))
    if is_mx(variant.w):
        found.append(Region("w_scale", found[-1].end, config.n // SCALE_ROWS, scale_width))
    return {region.name: region for region in found}


def stage_bytes(variant: Variant) -> int:
    return max(region.end for region in regions(variant).values())


class Pipeline:
    """Each wave has one stream of its own: a region, or half of one. Its descriptor is chosen once, before the loop.

    A ragged last K tile is taken first, and by ordinary loads, so the loop has no case for it.
    """

    def __init__(self, work: Work) -> None:
        self._work, self._regions = work, list(regions(work.variant).values())
        self._stage_bytes = stage_bytes(work.variant)
        streams, of_weights = [], []
        for index, region in enumerate(self._regions):
            rows = region.rows // 2 if index < work.variant.config.waves - len(self._regions) else region.rows
            for first in range(0, region.rows, rows):
                matrix, lds = region.matrix(work).below(first), region.start + first * region.pitch
                streams.append(Transfer.of(matrix, lds, rows, region.width, region.pad))
                of_weights += [len(streams) - 1] * (region.name == "w")
        assert len(streams) == work.variant.config.waves
        self._stream = Transfer.chosen(work.wave, streams)
        self._non_temporal = work.wave - of_weights[0] < len(of_weights) if work.variant.streams_weights else None

    def to_next(self, stage: Value) -> Value:
        """What to add to an address in a stage. Stages are named by their first addresses."""
        last = (self._work.variant.config.buffers - 1) * self._stage_bytes
        return fx.Uint32((stage == last).select(-last, self._stage_bytes))

    def request(self, turn: Value, stage: Value) -> None:
        """Start the wave's part of the tile that is taken after `turn` others."""
        stream, tile = self._stream, self._work.first_tile + turn - int(self._work.variant.ragged)
        moved = stream._replace(address=stream.address + fx.Uint64(tile * stream.width), lds=stream.lds + stage)
        moved.only_if(turn < self._work.tiles).load(self._non_temporal)

    def fill(self) -> None:
        """Start on every stage. The first is ready once a transfer for each of the others is all that is in flight."""
        for turn in range(self._work.variant.ragged, self._work.variant.config.buffers):
            self.request(turn, turn * self._stage_bytes)
        if self._work.variant.ragged:
            last = self._work.first_tile + self._work.tiles - 1
            for address, chunk in [pair for region in self._regions for pair in self._ragged_chunks(region, last)]:
                lds_store(address, 0, chunk)

    def _ragged_chunks(self, region: Region, tile: Value) -> list[tuple[Value, Value]]:
        """The thread's share of a region, with zeros past K, and where each chunk goes."""
        work, matrix, across = self._work, region.matrix(self._work), region.width // CHUNK
        buffer, count, chunks = matrix.buffer(), region.rows * across, []
        for first in range(ceil_div(count, work.variant.threads)):
            index = work.thread + first * work.variant.threads
            if count % work.variant.threads:
                index = least(index, count - 1)
            row, byte = index // across, index % across * CHUNK
            chunk = buffer.load(matrix.offset(row, tile * region.width + byte), count=4)
            if region.name.endswith("scale"):
                chunk = chunk & self._scales_inside_k(tile * work.variant.config.k + byte // SCALE_SLICE_BYTES * SLICE)
            chunks.append((region.start + row * region.pitch + byte, chunk))
        return chunks

    def _scales_inside_k(self, k: Value) -> Value:
        """A mask for the words of the slice at `k`. Padding may hold the NaN byte, which zero data would not cancel."""
        blocks = excess(self._work.k, k) // MX_BLOCK
        return fx.Int32((blocks < 4).select((1 << 8 * blocks) - 1, 0xFFFFFFFF))
