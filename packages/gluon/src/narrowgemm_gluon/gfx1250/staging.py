"""Device code that carries rows of an operand from memory through LDS to the matrix unit's registers.

TDM descriptors hold the true extents, and a transfer fills what lies beyond them with zeros.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4.async_copy import load_shared_relaxed
from triton.experimental.gluon.language.amd.gfx1250 import get_wmma_scale_layout, tdm

from ..amd.operands import Operand, aggregate, register_type, without_padding
from ..amd.sides import Side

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


@aggregate
class Stream:
    """A matrix that passes through a ring of LDS stages, `STEP` elements of K to each, in units of `GRAIN`."""

    source: tdm.tensor_descriptor
    stages: gl.shared_memory_descriptor
    STEP: gl.constexpr
    GRAIN: gl.constexpr

    @gluon.jit
    def transfer(self, step: gl.tensor, length: gl.tensor) -> tdm.tensor_descriptor:
        """Bounds are set outright: letting the offsets shrink them costs dozens of vector instructions."""
        COLUMNS: gl.constexpr = self.stages.shape[2]
        source = tdm.update_tensor_descriptor(self.source, add_offsets=[0, step * COLUMNS], pred=True)
        if length is not None:
            left = length - step * self.STEP
            grains = gl.cdiv(gl.maximum(left, 0).to(gl.uint32), self.GRAIN).to(gl.int32)
            bounds = source.shape[0], grains * (COLUMNS * self.GRAIN // self.STEP)
            source = tdm.update_tensor_descriptor(source, set_bounds=bounds, pred=left > 0)
        return source


@gluon.jit
def slots(streams: gl.tuple, stage: gl.tensor) -> gl.tuple:
    return [stream.stages.index(stage) for stream in streams]


@gluon.jit
def fetch(streams: gl.tuple, into: gl.tuple, step: gl.tensor, length: gl.tensor) -> None:
    """Start loading a step of K, whose `length` is None if that step is known to be whole.

    Each wave issues one transfer, of one stream: a wave may have only about a dozen in flight.
    """
    gl.static_assert(gl.num_warps() == 4)
    sources = [stream.transfer(step, length) for stream in streams]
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
    return Stream(source, gl.allocate_shared_memory(source.dtype, [STAGES, BLOCK[0], BLOCK[1]], LAYOUT), STEP, GRAIN)


@aggregate
class Ring:
    """LDS stages for `ROWS` rows. `streams` holds the elements, then any MX scales."""

    streams: gl.tuple
    SIDE: gl.constexpr
    ROWS: gl.constexpr
    LAYOUT: gl.constexpr

    @gluon.jit
    def read(self, stage: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr, length: gl.tensor) -> gl.tuple:
        """The elements and scales of `COUNT` rows. `length` is what is left of K, or None for a whole step."""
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
            if length is not None:
                scales = without_padding(scales, length)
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
        _stream(corner, operand.rows, operand.row_stride, ROWS, 128, BAND, STAGES, SHARED, SIDE.step, PER_BYTE),
    )
    if SIDE.scaling == "mx":
        SCALE_BAND: gl.constexpr = 32 if SIDE.tiled_scales else 1
        words = operand.scale_words() + start // 128 * SCALE_BAND
        streams += (
            _stream(words, operand.rows, operand.scale_row_stride, ROWS, 2, SCALE_BAND, STAGES, _IN_ORDER, 256, 128),
        )
    return Ring(streams, SIDE, ROWS, LAYOUT)
