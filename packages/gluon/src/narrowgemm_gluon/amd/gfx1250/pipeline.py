"""Device code that carries rows of an operand from memory into stages of LDS.

A TDM transfer fills the rows that do not exist with zeros. Its bound along K is reported to limit the data but not the
addresses, so TDM takes only whole K tiles. A ragged last one comes by ordinary loads, and is multiplied first.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.gfx1250 import buffer_load, tdm
from triton.language.core import builtin

from ..compiler import TRITON_3_9, aggregate, reinterpret
from ..fragments import Stage, data_rows, read_fragments, row_exponents, stored_type
from ..operands import Operand, scale_words
from ..traits import OperandTraits

_IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.constexpr_function
def _padded_layout(rows: int, columns: int, chunk: int) -> gl.PaddedSharedLayout:
    """With a chunk of 16 bytes as padding, the 16 rows that are read at once fall in different banks."""
    return gl.PaddedSharedLayout.with_identity_for([[columns, chunk]], [rows, columns], [1, 0])


@gluon.constexpr_function
def _interleaved_layout(rows: int, columns: int, tile_rows: int, tile_columns: int) -> gl.SharedLinearLayout:
    """[rows, columns], stored as row after row of small tiles."""
    down = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    across = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)]
    height, width = tile_rows.bit_length() - 1, tile_columns.bit_length() - 1
    return gl.SharedLinearLayout(across[:width] + down[:height] + across[width:] + down[height:])


@gluon.constexpr_function
def _ragged_layout(columns: int, run: int) -> gl.BlockedLayout:
    across = min(columns // run, 32)
    return gl.BlockedLayout([1, run], [32 // across, across], [4, 1] if columns <= 64 * run else [1, 4], [1, 0])


@gluon.constexpr_function
def _scale_interleave(traits: OperandTraits) -> int:
    return 32 if traits.scale_order == "gfx1250 tiles" else 1


@aggregate
class Stream:
    """A matrix that passes through LDS stages. Every `RUN` of its columns covers `RUN_K` elements of K."""

    origin: gl.tensor
    source: tdm.tensor_descriptor
    stages: gl.shared_memory_descriptor
    row_stride: gl.tensor
    RUN: gl.constexpr
    RUN_K: gl.constexpr
    K: gl.constexpr
    SCALE_GROUP: gl.constexpr  # 0 for elements

    @gluon.jit
    def column(self, k_tile: gl.tensor) -> gl.tensor:
        if self.K >= self.RUN_K:
            column = k_tile * self.stages.shape[2]
        else:  # a word of scales covers several K tiles
            column = k_tile // (self.RUN_K // self.K)
        return column

    @gluon.jit
    def load_ragged(self, length: gl.tensor) -> gl.tensor:
        """The K tile in which `length` ends, with zeros beyond it."""
        ROWS: gl.constexpr = self.stages.shape[1]
        COLUMNS: gl.constexpr = self.stages.shape[2]
        LAYOUT: gl.constexpr = _ragged_layout(
            COLUMNS, 1 if self.SCALE_GROUP else 128 // self.stages.dtype.primitive_bitwidth
        )
        row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
        column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        first = self.column(length // self.K)
        left = length - first // self.RUN * self.RUN_K
        inside = (row < self.source.shape[0]) & (column < gl.cdiv(left, self.RUN_K) * self.RUN)
        tile = buffer_load(self.origin + first, row * self.row_stride + column, inside)
        if self.SCALE_GROUP:  # a layout's padding may hold NaN, which zeros would not cancel
            groups = gl.cdiv(gl.maximum(left - column // self.RUN * self.RUN_K, 0), self.SCALE_GROUP)
            bits = groups * (32 * self.SCALE_GROUP // self.RUN_K)
            tile &= gl.where(bits < 32, (1 << (bits & 31)) - 1, -1)
        return tile


@gluon.jit
def _stream(
    origin: gl.tensor, rows: gl.tensor, row_stride: gl.tensor, ROWS: gl.constexpr, INTERLEAVE: gl.constexpr,
    RUN: gl.constexpr, RUN_K: gl.constexpr, SCALE_GROUP: gl.constexpr, TILE: gl.constexpr,
) -> Stream:  # fmt: skip
    """To TDM, each `INTERLEAVE` rows are one long row. `RUN` counts the columns of a single row."""
    BLOCK: gl.constexpr = [ROWS // INTERLEAVE, max(TILE.k // RUN_K, 1) * RUN * INTERLEAVE]
    LAYOUT: gl.constexpr = _IN_ORDER if SCALE_GROUP or INTERLEAVE > 1 else _padded_layout(ROWS, BLOCK[1], RUN)
    row_stride *= INTERLEAVE
    source = tdm.make_tensor_descriptor(origin, (gl.cdiv(rows, INTERLEAVE), BLOCK[1]), (row_stride, 1), BLOCK, LAYOUT)
    stages = gl.allocate_shared_memory(source.dtype, [TILE.stages, BLOCK[0], BLOCK[1]], LAYOUT)
    return Stream(origin, source, stages, row_stride, RUN * INTERLEAVE, RUN_K, TILE.k, SCALE_GROUP)


@aggregate
class Pipeline:
    """`ROWS` rows of a tile, which are read in equal parts. `streams` holds their elements, then any scales."""

    streams: gl.tuple
    folded_rows: gl.tuple  # for each part
    TRAITS: gl.constexpr
    ROWS: gl.constexpr
    K: gl.constexpr
    PARTIAL_K: gl.constexpr
    LAYOUT: gl.constexpr

    @gluon.jit
    def read(self, stage: gl.tensor, k_tile: gl.tensor, PART: gl.constexpr) -> gl.tuple:
        TRAITS: gl.constexpr = self.TRAITS
        COUNT: gl.constexpr = self.ROWS // len(self.folded_rows)
        data, scales = self.streams[0].stages.index(stage), None
        if TRAITS.shuffled:
            CHUNK: gl.constexpr = 128 // data.dtype.primitive_bitwidth
            SHAPE: gl.constexpr = [self.ROWS, data.shape[1] // 16]
            data = reinterpret(data, data.dtype, SHAPE, _interleaved_layout(self.ROWS, SHAPE[1], 16, CHUNK))
        if TRAITS.streams_scales:
            scales = self.streams[1].stages.index(stage)
            if TRAITS.scaling == "mx" or TRAITS.scale_order == "gfx1250 tiles":
                BYTES: gl.constexpr = _interleaved_layout(self.ROWS, self.K // 32, _scale_interleave(TRAITS), 4)
                scales = reinterpret(scales, gl.uint8, [self.ROWS, self.K // 32], BYTES)
            scales = scales.slice(PART * COUNT // TRAITS.block_rows, max(COUNT // TRAITS.block_rows, 1))
        held = Stage(data_rows(data, PART * COUNT, COUNT, TRAITS), scales, k_tile * self.K, None)
        return read_fragments(held, self.folded_rows[PART], COUNT, self.K, TRAITS, self.PARTIAL_K, self.LAYOUT)


@gluon.jit
def make_pipeline(
    operand: Operand, start: gl.tensor, ROWS: gl.constexpr, PARTS: gl.constexpr, PARTIAL_K: gl.constexpr,
    TILE: gl.constexpr, LAYOUT: gl.constexpr,
) -> Pipeline:  # fmt: skip
    """Its K tile 0 is at element `start` of K."""
    TRAITS: gl.constexpr = operand.TRAITS
    TYPE: gl.constexpr = stored_type(TRAITS)
    CHUNK: gl.constexpr = 128 // TYPE.primitive_bitwidth
    CHUNK_K: gl.constexpr = 128 // TRAITS.bits
    INTERLEAVE: gl.constexpr = 16 if TRAITS.shuffled else 1
    origin = operand.data.to(gl.pointer_type(TYPE)) + start // CHUNK_K * (CHUNK * INTERLEAVE)
    row_stride = operand.row_stride // 16 * CHUNK
    streams: gl.tuple = (_stream(origin, operand.rows, row_stride, ROWS, INTERLEAVE, CHUNK, CHUNK_K, 0, TILE),)
    if TRAITS.streams_scales:
        TILED: gl.constexpr = _scale_interleave(TRAITS)
        words = scale_words(operand) + start // TRAITS.word_k * TILED
        rows = gl.cdiv(operand.rows, TRAITS.block_rows)
        HELD: gl.constexpr = max(ROWS // TRAITS.block_rows, 1)
        streams += (_stream(words, rows, operand.scale_row_stride, HELD, TILED, 1, TRAITS.word_k, TRAITS.group, TILE),)
    folded_rows: gl.tuple = ()
    for first in gl.static_range(0, ROWS, ROWS // PARTS):
        folded_rows += (row_exponents(operand, first, ROWS // PARTS, LAYOUT),)
    return Pipeline(streams, folded_rows, TRAITS, ROWS, TILE.k, PARTIAL_K, LAYOUT)


@gluon.jit
def buffers(pipelines: gl.tuple, stage: gl.tensor) -> gl.tuple:
    return [[stream.stages.index(stage) for stream in pipeline.streams] for pipeline in pipelines]


@gluon.constexpr_function
def _issuers(first: int, second: int) -> tuple[int, ...]:
    """For a transfer of two pipelines of so many streams: the mask of the waves that issue each stream."""
    masks = {
        (1, 0): (0b1111,),
        (2, 0): (0b0011, 0b0100),
        (1, 1): (0b0011, 0b1100),
        (1, 2): (0b0011, 0b0100, 0b1000),
        (2, 1): (0b0001, 0b0010, 0b1100),
        (2, 2): (0b0001, 0b0010, 0b0100, 0b1000),
    }
    return masks[first, second]


@gluon.constexpr_function
def _shares_transfer(count: int, non_temporal: bool) -> bool:
    """Whether the activations go with the weights. A transfer has one cache policy and at most two pipelines."""
    return count == 2 and not non_temporal


@builtin
def _members(sources: gl.tuple, stages: gl.tuple, issuers: gl.constexpr, _semantic: Any = None) -> gl.tuple:
    """Device code could not zip these: it turns the constants of a tuple into tensors."""
    return gl.tuple([gl.tuple(member) for member in zip(sources, stages, issuers, strict=True)])


@gluon.jit
def _transfer(pipelines: gl.tuple, into: gl.tuple, k_tile: gl.tensor, wanted: gl.tensor, POLICY: gl.constexpr) -> None:
    """Each wave issues one stream, since a wave may have only about a dozen transfers in flight."""
    gl.static_assert(gl.num_warps() == 4)
    ISSUERS: gl.constexpr = _issuers(len(into[0]), len(into[1]) if len(into) > 1 else 0)
    sources: gl.tuple = ()
    stages: gl.tuple = ()
    for i in gl.static_range(len(pipelines)):
        stages += into[i]
        sources += [
            tdm.update_tensor_descriptor(stream.source, add_offsets=[0, stream.column(k_tile)], pred=wanted)
            for stream in pipelines[i].streams
        ]
    if TRITON_3_9 and len(sources) > 1:
        tdm.async_load_fused(_members(sources, stages, ISSUERS), cache_modifier=POLICY)
    else:
        for i in gl.static_range(len(sources)):
            tdm.async_load(sources[i], dest=stages[i], warp_used_hint=ISSUERS[i], cache_modifier=POLICY)


@gluon.jit
def fetch(
    pipelines: gl.tuple, into: gl.tuple, k_tile: gl.tensor, wanted: gl.tensor, NON_TEMPORAL: gl.constexpr
) -> None:
    """Start loading a whole K tile, if it is `wanted`. The first pipeline is the activations'."""
    if _shares_transfer(len(pipelines), NON_TEMPORAL):
        _transfer(pipelines, into, k_tile, wanted, "")
    else:
        _transfer(pipelines[1:], into[1:], k_tile, wanted, ".cs" if NON_TEMPORAL else "")
        _transfer(pipelines[:1], into[:1], k_tile, wanted, "")


@gluon.jit
def wait(pipelines: gl.tuple, IN_FLIGHT: gl.constexpr, NON_TEMPORAL: gl.constexpr) -> None:
    """Until all but the last `IN_FLIGHT` calls of `fetch` have landed."""
    if TRITON_3_9:
        tdm.async_wait(IN_FLIGHT * (1 if _shares_transfer(len(pipelines), NON_TEMPORAL) else 2))
    else:
        tdm.async_wait(IN_FLIGHT * (len(pipelines[0].streams) + (len(pipelines) - 1) * len(pipelines[1].streams)))
