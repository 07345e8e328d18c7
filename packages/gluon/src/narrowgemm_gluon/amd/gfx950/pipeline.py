"""Device code that carries rows of an operand from memory into stages of LDS.

A load straight to LDS writes a wave's lanes side by side, so each lane works out which bytes belong in its place.
A masked lane writes zeros, which pads a ragged K. A buffer has a place for every thread, and spare ones hold copies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import async_copy

from ..compiler import aggregate, reinterpret
from ..fragments import Stage, data_rows, read_fragments, row_exponents, stored_type
from ..operands import Operand, scale_words, source_rows
from ..traits import OperandTraits

_IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_PANEL_CHUNKS = 8  # of 16 bytes: a cache line. Longer plain rows lie in LDS as panels of this width.


@gluon.constexpr_function
def _bases(axis: int, first: int, end: int) -> list[list[int]]:
    """Of a linear layout: the powers of two from `first` to below `end`, along an axis."""
    return [[1 << bit, 0][:: -1 if axis else 1] for bit in range(first.bit_length() - 1, end.bit_length() - 1)]


@gluon.constexpr_function
def _panel_chunks(traits: OperandTraits, k: int) -> int:
    return min(k * traits.bits // 128, _PANEL_CHUNKS)


@gluon.constexpr_function
def _swizzle(traits: OperandTraits, k: int, bit: int) -> int:
    """What a bit of the row number flips in the number of a 16-byte chunk.

    ds_read_b128 serves rows 0-3 and 12-15 of one group of lanes together with rows 4-11 of the next, whose chunk is
    one, two or four further on. These flips spread either set over all 64 banks.
    """
    if _panel_chunks(traits, k) == 4:
        return {2: 2, 3: 3}.get(bit, 0)
    return ({1: 1, 2: 2} if traits.lane_k * traits.bits == 512 else {1: 1, 2: 4, 3: 6}).get(bit, 0)


@gluon.constexpr_function
def _data_layout(traits: OperandTraits, rows: int, held_rows: int, k: int) -> gl.SharedLinearLayout:
    """A stage's elements as [held_rows, columns of `stored_type`]."""
    chunk = 128 // stored_type(traits).primitive_bitwidth
    columns, panel = k * traits.bits // 128 * chunk, _panel_chunks(traits, k) * chunk
    if traits.shuffled:
        bases = _bases(1, 1, chunk) + _bases(0, 1, 16) + _bases(1, chunk, columns) + _bases(0, 16, held_rows)
        return gl.SharedLinearLayout(bases)
    swizzled = [[row, chunk * _swizzle(traits, k, bit)] for bit, (row, _) in enumerate(_bases(0, 1, rows))]
    return gl.SharedLinearLayout(
        _bases(1, 1, panel) + swizzled + _bases(1, panel, columns) + _bases(0, rows, held_rows)
    )


@gluon.constexpr_function
def _scale_words(traits: OperandTraits, k: int) -> int:
    return traits.stage_words(k)


@gluon.constexpr_function
def _scale_layout(traits: OperandTraits, rows: int, held_rows: int, words: int) -> gl.SharedLinearLayout:
    """A stage's scales as [held_rows, words], or [held_rows, bytes] where a word holds those of several rows."""
    if traits.scale_order == "gfx950 tiles":
        bases = [[16, 0], [0, 4], *_bases(0, 1, 16), *_bases(1, 1, 4), *_bases(1, 8, 4 * words), *_bases(0, 32, rows)]
    elif traits.scale_order == "by column":
        bases = _bases(0, 1, rows) + _bases(1, 1, 4 * words)
    elif traits.scaling == "mx":  # a lane reads all the words of one row
        bases = _bases(1, 1, words) + _bases(0, 1, rows)
    else:  # a lane reads one word of several rows
        bases = _bases(0, 1, rows) + _bases(1, 1, words)
    return gl.SharedLinearLayout(bases + _bases(0, rows, held_rows))


@aggregate
class Stream:
    """LDS stages, and what each thread loads into them: its offset from `origin`, and its first element of K."""

    stages: gl.shared_memory_descriptor
    origin: gl.tensor
    offsets: gl.tensor
    firsts: gl.tensor


@gluon.jit
def _data_stream(
    operand: Operand, start: gl.tensor, skipped: gl.tensor, FIRST: gl.constexpr, ROWS: gl.constexpr, TILE: gl.constexpr
) -> Stream:
    TRAITS: gl.constexpr = operand.TRAITS
    CHUNKS: gl.constexpr = TILE.k * TRAITS.bits // 128
    PLACES: gl.constexpr = max(ROWS * CHUNKS, 64 * TILE.waves)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [64, 1], [TILE.waves, 1], [1, 0])
    place = gl.arange(0, PLACES, gl.SliceLayout(1, LAYOUT)) % (ROWS * CHUNKS)
    chunks_per_row = operand.row_stride // 16
    if TRAITS.shuffled:
        row = skipped + source_rows(operand, FIRST + place // (16 * CHUNKS) * 16 + place % 16)
        chunk = place // 16 % CHUNKS
        source = (row & -16) * chunks_per_row + chunk * 16 + (row & 15)
    else:
        PANEL: gl.constexpr = _panel_chunks(TRAITS, TILE.k)
        row, chunk = place // PANEL % ROWS, place // (PANEL * ROWS) * PANEL + place % PANEL
        for bit in gl.static_range(4):
            chunk ^= (row >> bit & 1) * _swizzle(TRAITS, TILE.k, bit)
        source = (skipped + source_rows(operand, FIRST + row)) * chunks_per_row + chunk
    offsets = source[:, None] * 16 + gl.arange(0, 16, gl.SliceLayout(0, LAYOUT))[None, :]
    stages = gl.allocate_shared_memory(gl.uint8, [TILE.stages, PLACES, 16], _IN_ORDER)
    return Stream(stages, operand.data + _data_offset(start, TRAITS), offsets, chunk[:, None] * (128 // TRAITS.bits))


@gluon.jit
def _data_offset(k: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    return k * (2 * TRAITS.bits) if TRAITS.shuffled else k >> 1 if TRAITS.bits == 4 else k * (TRAITS.bits // 8)


@gluon.jit
def _scale_offset(operand: Operand, k: gl.tensor) -> gl.tensor:
    TRAITS: gl.constexpr = operand.TRAITS
    k = gl.to_tensor(k).to(gl.uint32)
    if TRAITS.scale_order == "gfx950 tiles":
        offset = k // 256 * 64
    elif TRAITS.scale_order == "by column":
        offset = (k // 32).to(gl.int64) * operand.scale_word_stride
    elif TRAITS.scale_bytes < 4 and TRAITS.scale_order == "plain":
        offset = k // TRAITS.word_k
    else:
        offset = (k // TRAITS.word_k).to(gl.int64) * operand.scale_word_stride
    return offset


@gluon.jit
def _scale_stream(
    operand: Operand, start: gl.tensor, skipped: gl.tensor, FIRST: gl.constexpr, ROWS: gl.constexpr, TILE: gl.constexpr
) -> Stream:
    TRAITS: gl.constexpr = operand.TRAITS
    WORDS: gl.constexpr = _scale_words(TRAITS, TILE.k)
    PLACES: gl.constexpr = max(ROWS * WORDS, 64 * TILE.waves)
    place = gl.arange(0, PLACES, gl.BlockedLayout([1], [64], [TILE.waves], [0])) % (ROWS * WORDS)
    origin = scale_words(operand)
    if TRAITS.scale_order == "gfx950 tiles":
        row, word = skipped + source_rows(operand, FIRST + place // (32 * WORDS) * 32), place % (32 * WORDS)
        offsets, firsts = (row & -32) * operand.scale_row_stride + word, word // 64 * 256
    elif TRAITS.scale_order == "by column":
        row, block = skipped + source_rows(operand, FIRST + place % (ROWS // 4) * 4), place // (ROWS // 4)
        origin += operand.top >> 2
        offsets, firsts = (row >> 2) + block * operand.scale_word_stride, block * 32
    else:
        if TRAITS.scaling == "mx":
            row, word = place // WORDS, place % WORDS
        else:
            row, word = place % ROWS, place // ROWS
        row = skipped + source_rows(operand, FIRST + row)
        if TRAITS.block_rows > 1:
            row = (row + (operand.top % TRAITS.block_rows).to(gl.int32)) // TRAITS.block_rows
        offsets, firsts = row * operand.scale_row_stride + word * operand.scale_word_stride, word * TRAITS.word_k
    stages = gl.allocate_shared_memory(gl.int32, [TILE.stages, PLACES], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Stream(stages, origin + _scale_offset(operand, start), offsets.to(gl.int32), firsts)


@aggregate
class Pipeline:
    """`ROWS` rows of a tile. `streams` holds their elements, then any scales. `k` counts within a part of K."""

    operand: Operand
    streams: gl.tuple
    folded_rows: gl.tuple
    length: gl.tensor
    ROWS: gl.constexpr
    K: gl.constexpr
    PARTIAL_K: gl.constexpr
    LAYOUT: gl.constexpr
    NON_TEMPORAL: gl.constexpr

    @gluon.jit
    def fetch(self, stage: gl.tensor, k: gl.tensor, WHOLE: gl.constexpr) -> None:
        """Start loading the K tile at `k`, which lies within `length` if it is `WHOLE`."""
        for i in gl.static_range(len(self.streams)):
            stream = self.streams[i]
            origin = stream.origin + (_scale_offset(self.operand, k) if i else _data_offset(k, self.operand.TRAITS))
            wanted = None if WHOLE else stream.firsts < self.length - k
            async_copy.buffer_load_to_shared(
                stream.stages.index(stage), origin, stream.offsets, wanted,
                cache_modifier=".cs" if self.NON_TEMPORAL and i == 0 else "",
            )  # fmt: skip

    @gluon.jit
    def read(self, stage: gl.tensor, k: gl.tensor, WHOLE: gl.constexpr) -> gl.tuple:
        TRAITS: gl.constexpr = self.operand.TRAITS
        TYPE: gl.constexpr = stored_type(TRAITS)
        data, scales = self.streams[0].stages.index(stage), None
        HELD: gl.constexpr = data.shape[0] * 128 // (self.K * TRAITS.bits)
        SHAPE: gl.constexpr = [HELD, self.K * TRAITS.bits // TYPE.primitive_bitwidth]
        data = reinterpret(data, TYPE, SHAPE, _data_layout(TRAITS, self.ROWS, HELD, self.K))
        if TRAITS.streams_scales:
            WORDS: gl.constexpr = _scale_words(TRAITS, self.K)
            scales = self.streams[1].stages.index(stage)
            SCALE_ROWS: gl.constexpr = scales.shape[0] // WORDS
            SCALES: gl.constexpr = _scale_layout(TRAITS, self.ROWS, SCALE_ROWS, WORDS)
            if TRAITS.scale_order == "gfx950 tiles" or TRAITS.scale_order == "by column":
                scales = reinterpret(scales, gl.uint8, [SCALE_ROWS, 4 * WORDS], SCALES)
            else:
                scales = reinterpret(scales, gl.int32, [SCALE_ROWS, WORDS], SCALES)
            scales = scales.slice(0, 1 if TRAITS.shared_rows >= self.ROWS else self.ROWS)
        held = Stage(data_rows(data, 0, self.ROWS, TRAITS), scales, gl.to_tensor(k), None if WHOLE else self.length - k)
        return read_fragments(held, self.folded_rows, self.ROWS, self.K, TRAITS, self.PARTIAL_K, self.LAYOUT)


@gluon.jit
def make_pipeline(
    operand: Operand, base: Operand, start: gl.tensor, length: gl.tensor, FIRST: gl.constexpr, ROWS: gl.constexpr,
    TRAITS: gl.constexpr, TILE: gl.constexpr, LAYOUT: gl.constexpr, NON_TEMPORAL: gl.constexpr,
) -> Pipeline:  # fmt: skip
    """For the tile's rows from `FIRST` on, and `length` elements of K from `start`.

    They are addressed from `base`, which has as many rows. So both halves of a weight share their buffer descriptors.
    """
    skipped = (operand.top - base.top).to(gl.int32)
    streams: gl.tuple = (_data_stream(base, start, skipped, FIRST, ROWS, TILE),)
    if operand.TRAITS.streams_scales:
        streams += (_scale_stream(base, start, skipped, FIRST, ROWS, TILE),)
    folded_rows = row_exponents(operand, FIRST, ROWS, LAYOUT)
    return Pipeline(operand, streams, folded_rows, length, ROWS, TILE.k, TRAITS.partial_k, LAYOUT, NON_TEMPORAL)
