"""Device code that carries rows of an operand from memory through LDS to the matrix unit's registers.

A TDM transfer fills the rows that do not exist with zeros. Its bound along K is reported to limit the data but not the
addresses, so TDM takes only whole steps. A ragged last step comes by ordinary loads, and is multiplied first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4.async_copy import load_shared_relaxed
from triton.experimental.gluon.language.amd.gfx1250 import buffer_load, get_wmma_scale_layout, tdm

from ..operands import Operand, aggregate, register_type
from ..sides import Side

_IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.constexpr_function
def _padded_layout(rows: int) -> gl.PaddedSharedLayout:
    """With 16 bytes of padding, the 16 rows that are read at once fall in different banks."""
    return gl.PaddedSharedLayout.with_identity_for([[128, 16]], [rows, 128], [1, 0])


@gluon.constexpr_function
def _shuffled_layout(rows: int) -> gl.SharedLinearLayout:
    """The elements of a stage of shuffled rows, as [rows, 128]."""
    down, across = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)], [[0, 1 << bit] for bit in range(7)]
    return gl.SharedLinearLayout(across[:4] + down[:4] + across[4:] + down[4:])


@gluon.constexpr_function
def _mx_scale_layout(side: Side, rows: int) -> gl.SharedLinearLayout:
    """The scale bytes of a stage as [rows, 8 blocks]."""
    down, together = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)], 5 if side.tiled_scales else 0
    return gl.SharedLinearLayout([[0, 1], [0, 2], *down[:together], [0, 4], *down[together:]])


@gluon.constexpr_function
def _ragged_layout(columns: int, run: int) -> gl.BlockedLayout:
    across = min(columns // run, 32)
    return gl.BlockedLayout([1, run], [32 // across, across], [4, 1] if across < 32 else [1, 4], [1, 0])


@aggregate
class Stream:
    """A matrix that passes through a ring of LDS stages, `STEP` elements of K to each, in units of `GRAIN`."""

    corner: gl.tensor
    source: tdm.tensor_descriptor
    stages: gl.shared_memory_descriptor
    row_stride: gl.tensor
    STEP: gl.constexpr
    GRAIN: gl.constexpr

    @gluon.jit
    def load_ragged(self, length: gl.tensor) -> gl.tensor:
        """The step in which `length` ends, with zeros beyond it."""
        COLUMNS: gl.constexpr = self.stages.shape[2]
        PER_GRAIN: gl.constexpr = COLUMNS * self.GRAIN // self.STEP
        ARE_SCALES: gl.constexpr = self.corner.dtype.element_ty == gl.int32
        LAYOUT: gl.constexpr = _ragged_layout(COLUMNS, 1 if ARE_SCALES else 16)
        row = gl.arange(0, self.stages.shape[1], gl.SliceLayout(1, LAYOUT))[:, None]
        column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        left = length % self.STEP
        inside = (row < self.source.shape[0]) & (column < gl.cdiv(left, self.GRAIN) * PER_GRAIN)
        tile = buffer_load(self.corner + length // self.STEP * COLUMNS, row * self.row_stride + column, inside)
        if ARE_SCALES:  # a layout's padding may hold NaN, which zeros would not cancel
            blocks = (left - column // PER_GRAIN * self.GRAIN) // 32
            tile &= gl.where(blocks < 4, (1 << 8 * (blocks & 3)) - 1, -1)
        return tile


@gluon.jit
def slots(streams: gl.tuple, stage: gl.tensor) -> gl.tuple:
    return [stream.stages.index(stage) for stream in streams]


@gluon.jit
def fetch(streams: gl.tuple, into: gl.tuple, step: gl.tensor, wanted: gl.tensor) -> None:
    """Start loading a whole step of K, if it is `wanted`.

    Each wave issues one transfer, of one stream: a wave may have only about a dozen in flight.
    """
    gl.static_assert(gl.num_warps() == 4)
    sources = [
        tdm.update_tensor_descriptor(stream.source, add_offsets=[0, step * stream.stages.shape[2]], pred=wanted)
        for stream in streams
    ]
    if len(streams) == 2:
        tdm.async_load_fused(((sources[0], into[0], 0b0011), (sources[1], into[1], 0b1100)))
    else:
        tdm.async_load_fused(
            (
                (sources[0], into[0], 0b0001),
                (sources[1], into[1], 0b0010),
                (sources[2], into[2], 0b0100),
                (sources[3], into[3], 0b1000),
            )
        )


@gluon.jit
def _stream(
    corner: gl.tensor, rows: gl.tensor, row_stride: gl.tensor, ROWS: gl.constexpr, COLUMNS: gl.constexpr,
    BAND: gl.constexpr, STAGES: gl.constexpr, LAYOUT: gl.constexpr, STEP: gl.constexpr, GRAIN: gl.constexpr,
) -> Stream:  # fmt: skip
    """To TDM, each `BAND` of interleaved rows is one long row."""
    BLOCK: gl.constexpr = [ROWS // BAND, COLUMNS * BAND]
    source = tdm.make_tensor_descriptor(corner, (gl.cdiv(rows, BAND), BLOCK[1]), (row_stride * BAND, 1), BLOCK, LAYOUT)
    stages = gl.allocate_shared_memory(source.dtype, [STAGES, BLOCK[0], BLOCK[1]], LAYOUT)
    return Stream(corner, source, stages, row_stride * BAND, STEP, GRAIN)


@aggregate
class Ring:
    """LDS stages for `ROWS` rows. `streams` holds the elements, then any MX scales."""

    streams: gl.tuple
    SIDE: gl.constexpr
    ROWS: gl.constexpr
    LAYOUT: gl.constexpr

    @gluon.jit
    def read(self, stage: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tuple:
        """The elements and scales of `COUNT` rows."""
        tile, scales = self.streams[0].stages.index(stage), None
        if self.SIDE.shuffled:
            tile = tile.reinterpret(tile.dtype, [self.ROWS, 128], _shuffled_layout(self.ROWS))
        if self.SIDE.index:
            tile = tile.permute((1, 0))
        tile = tile.slice(FIRST, COUNT, self.SIDE.index)
        if self.SIDE.scaling == "mx":
            codes = self.streams[1].stages.index(stage)
            codes = codes.reinterpret(gl.uint8, [self.ROWS, 8], _mx_scale_layout(self.SIDE, self.ROWS))
            scales = load_shared_relaxed(codes.slice(FIRST, COUNT), get_wmma_scale_layout(self.LAYOUT, [COUNT, 8]))
        return load_shared_relaxed(tile, self.LAYOUT), scales


@gluon.jit
def make_ring(
    operand: Operand, start: gl.tensor, ROWS: gl.constexpr, STAGES: gl.constexpr, LAYOUT: gl.constexpr
) -> Ring:
    """Its step 0 is at element `start` of K."""
    SIDE: gl.constexpr = operand.SIDE
    PER_BYTE: gl.constexpr = SIDE.step // SIDE.step_bytes
    BAND: gl.constexpr = 16 if SIDE.shuffled else 1
    corner = operand.data.to(gl.pointer_type(register_type(SIDE))) + start // PER_BYTE * BAND
    SHARED: gl.constexpr = _IN_ORDER if SIDE.shuffled else _padded_layout(ROWS)
    streams: gl.tuple = (
        _stream(corner, operand.rows, operand.row_stride, ROWS, 128, BAND, STAGES, SHARED, SIDE.step, 16 * PER_BYTE),
    )
    if SIDE.scaling == "mx":
        SCALE_BAND: gl.constexpr = 32 if SIDE.tiled_scales else 1
        words = operand.scale_words() + start // 128 * SCALE_BAND
        streams += (
            _stream(words, operand.rows, operand.scale_row_stride, ROWS, 2, SCALE_BAND, STAGES, _IN_ORDER, 256, 128),
        )
    return Ring(streams, SIDE, ROWS, LAYOUT)
