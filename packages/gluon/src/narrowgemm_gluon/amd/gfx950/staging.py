"""Device code that carries rows of an operand from memory through LDS to the matrix unit's registers.

A load straight to LDS writes a wave's lanes side by side, so each lane works out which bytes belong in its
place. A masked lane writes zeros, which pads both a ragged K and a buffer with more places than rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import async_copy, get_mfma_scale_layout

from narrowgemm_triton.device.elements import decode

from ..operands import Operand, aggregate, register_type, row_scales, split_scale
from ..sides import Side
from .int4 import int4_to_e4m3

_IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.constexpr_function
def _swizzle(row_bytes: int, bit: int) -> int:
    """What a bit of the row number flips in the number of a 16-byte chunk.

    ds_read_b128 serves rows 0-3 and 12-15 of one chunk together with rows 4-11 of the next, or of the next but
    one. These flips spread either set over all 64 banks.
    """
    return {64: {2: 2, 3: 3}, 128: {1: 1, 2: 4, 3: 6}}[row_bytes].get(bit, 0)


@gluon.constexpr_function
def _data_layout(side: Side, rows: int, unit: int) -> gl.SharedLinearLayout:
    """The bytes of a stage as [rows, columns of `unit` bytes]."""
    chunk = [[0, 1 << bit] for bit in range((16 // unit).bit_length() - 1)]
    across = [[0, 16 // unit << bit] for bit in range((side.step_bytes // 16).bit_length() - 1)]
    down = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    if side.shuffled:
        return gl.SharedLinearLayout(chunk + down[:4] + across + down[4:])
    swizzled = [[row, 16 // unit * _swizzle(side.step_bytes, bit)] for bit, (row, _) in enumerate(down)]
    return gl.SharedLinearLayout(chunk + across + swizzled)


@gluon.constexpr_function
def _mx_scale_layout(side: Side, rows: int) -> gl.SharedLinearLayout:
    """The scale bytes of a stage as [rows, 8 blocks]."""
    down = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    if side.tiled_scales:
        return gl.SharedLinearLayout([down[4], [0, 4], *down[:4], [0, 1], [0, 2], *down[5:]])
    return gl.SharedLinearLayout([[0, 1], [0, 2], [0, 4], *down])


@gluon.constexpr_function
def _int4_word_layout(layout: gl.DistributedLinearLayout, index: int) -> gl.DistributedLinearLayout:
    """From the layout of a decoded operand, that of its packed [rows, 16] words."""

    def packed(bases: list[list[int]]) -> list[list[int]]:
        return [[basis[index], basis[1 - index] // 8] for basis in bases]

    registers, lanes, waves = packed(layout.reg_bases[3:]), packed(layout.lane_bases), packed(layout.warp_bases)
    return gl.DistributedLinearLayout(registers, lanes, waves, [], packed([layout.shape])[0])


@aggregate
class Ring:
    """LDS stages for `ROWS` rows of a tile, from its row `FIRST` on. `k` counts from element `start` of K."""

    operand: Operand
    data: gl.shared_memory_descriptor
    scales: gl.base_value
    start: gl.tensor
    length: gl.tensor
    FIRST: gl.constexpr
    ROWS: gl.constexpr
    LAYOUT: gl.constexpr

    @gluon.jit
    def fetch(self, stage: gl.tensor, k: gl.tensor, WHOLE: gl.constexpr) -> None:
        """Start loading the step at `k`, which lies within `length` if it is `WHOLE`."""
        SIDE: gl.constexpr = self.operand.SIDE
        PER_BYTE: gl.constexpr = SIDE.step // SIDE.step_bytes
        ACROSS: gl.constexpr = SIDE.step_bytes // 16
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [64, 1], [gl.num_warps(), 1], [1, 0])
        place = gl.arange(0, self.data.shape[1], gl.SliceLayout(1, LAYOUT))
        chunks_per_row = self.operand.row_stride // 16
        if SIDE.shuffled:
            row, chunk = self.FIRST + place // (16 * ACROSS) * 16 + place % 16, place // 16 % ACROSS
            source = row // 16 * 16 * chunks_per_row + chunk * 16 + row % 16
            corner = self.operand.data + self.start * (16 // PER_BYTE) + k * (16 // PER_BYTE)
        else:
            row, chunk = self.FIRST + place // ACROSS, place % ACROSS
            for bit in gl.static_range(4):
                chunk ^= (row >> bit & 1) * _swizzle(SIDE.step_bytes, bit)
            source = row * chunks_per_row + chunk
            corner = self.operand.data + (self.start >> (PER_BYTE - 1)) + (k >> (PER_BYTE - 1))
        wanted = row < gl.minimum(self.operand.rows, self.FIRST + self.ROWS)
        if not WHOLE:
            wanted &= chunk * (16 * PER_BYTE) < self.length - k
        offsets = source[:, None] * 16 + gl.arange(0, 16, gl.SliceLayout(0, LAYOUT))[None, :]
        async_copy.buffer_load_to_shared(self.data.index(stage), corner, offsets, wanted[:, None])
        if SIDE.scaling == "mx" or SIDE.scaling == "group":
            self._fetch_scales(stage, k, WHOLE)

    @gluon.jit
    def _fetch_scales(self, stage: gl.tensor, k: gl.tensor, WHOLE: gl.constexpr) -> None:
        operand = self.operand
        SIDE: gl.constexpr = operand.SIDE
        place = gl.arange(0, self.scales.shape[1], gl.BlockedLayout([1], [64], [gl.num_warps()], [0]))
        corner, ahead = operand.scale_words(), 0
        if SIDE.scaling == "group":
            row = self.FIRST + place
            offsets = row // SIDE.block_rows * operand.scale_row_stride
            word = ((self.start + k) >> 7) * operand.scale.dtype.element_ty.primitive_bitwidth >> 5
            corner += word.to(gl.int64) * operand.scale_word_stride
        elif SIDE.tiled_scales:
            row = self.FIRST + place // 64 * 32
            offsets = row * operand.scale_row_stride + place % 64
            corner = corner + (self.start >> 2) + (k >> 2)
        else:
            row, ahead = self.FIRST + place // 2, place % 2 * 128
            offsets = row * operand.scale_row_stride + place % 2
            corner = corner + (self.start >> 7) + (k >> 7)
        wanted = row < gl.minimum(operand.rows, self.FIRST + self.ROWS)
        if not WHOLE:
            wanted &= ahead < self.length - k
        async_copy.buffer_load_to_shared(self.scales.index(stage), corner, offsets, wanted)

    @gluon.jit
    def _elements(self, stage: gl.tensor) -> gl.tensor:
        SIDE: gl.constexpr = self.operand.SIDE
        HELD: gl.constexpr = self.data.shape[1] * 16 // SIDE.step_bytes
        if SIDE.element == "int4":
            words = self.data.index(stage).reinterpret(gl.int32, [HELD, 16], _data_layout(SIDE, HELD, 4))
            SHAPE: gl.constexpr = [128, self.ROWS] if SIDE.index else [self.ROWS, 128]
            WORDS: gl.constexpr = _int4_word_layout(gl.to_linear_layout(self.LAYOUT, SHAPE), SIDE.index)
            codes = int4_to_e4m3(async_copy.load_shared_relaxed(words.slice(0, self.ROWS), WORDS))
            if SIDE.index:
                codes = codes.permute(1, 0)
            codes = gl.convert_layout(codes, self.LAYOUT, assert_trivial=True)
        else:
            tile = self.data.index(stage).reinterpret(register_type(SIDE), [HELD, 128], _data_layout(SIDE, HELD, 1))
            tile = tile.slice(0, self.ROWS)
            if SIDE.index:
                tile = tile.permute((1, 0))
            codes = async_copy.load_shared_relaxed(tile, self.LAYOUT)
        return codes

    @gluon.jit
    def _mx_scales(self, stage: gl.tensor, k: gl.tensor, WHOLE: gl.constexpr) -> gl.tensor:
        HELD: gl.constexpr = self.scales.shape[1] // 2
        LAYOUT: gl.constexpr = get_mfma_scale_layout(self.LAYOUT, [self.ROWS, 8])
        tile = self.scales.index(stage).reinterpret(gl.uint8, [HELD, 8], _mx_scale_layout(self.operand.SIDE, HELD))
        codes = async_copy.load_shared_relaxed(tile.slice(0, self.ROWS), LAYOUT)
        if not WHOLE:  # a layout's padding may hold NaN, which zeros would not cancel
            codes = gl.where((gl.arange(0, 8, gl.SliceLayout(0, LAYOUT)) * 32 < self.length - k)[None, :], codes, 0)
        return codes

    @gluon.jit
    def _group_scales(self, stage: gl.tensor, k: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
        """`split_scale` for each row."""
        TYPE: gl.constexpr = self.operand.scale.dtype.element_ty
        # One read of a block's scale shows the compiler that the factors of its rows are equal.
        COUNT: gl.constexpr = 1 if self.operand.SIDE.block_rows >= self.ROWS else self.ROWS
        words = async_copy.load_shared_relaxed(self.scales.index(stage).slice(0, COUNT), LAYOUT)
        words = words.broadcast_to(self.ROWS)
        codes = (words >> (((self.start + k) >> 7) * TYPE.primitive_bitwidth & 31)).to(TYPE)
        return split_scale(decode(codes, self.operand.SIDE.scale))

    @gluon.jit
    def row_exponents(self) -> gl.tuple:
        """What `read` needs of a side whose scales cover whole rows, fetched once."""
        operand, codes = self.operand, None
        if operand.SIDE.scaling == "folded row":
            BLOCKS: gl.constexpr = get_mfma_scale_layout(self.LAYOUT, [self.ROWS, 4])
            rows = self.FIRST + gl.arange(0, self.ROWS, gl.SliceLayout(1, BLOCKS))
            scales = operand.scale, operand.scale_row_stride
            codes = row_scales(scales, operand.top + rows, operand.top + operand.rows, operand.SIDE.scale)[0]
        return (codes,)

    @gluon.jit
    def read(self, stage: gl.tensor, k: gl.tensor, row_exponents: gl.tuple, WHOLE: gl.constexpr) -> gl.tuple:
        """A step's elements, the e8m0 scales of the matrix instruction, and a factor for its result."""
        SIDE: gl.constexpr = self.operand.SIDE
        BLOCKS: gl.constexpr = get_mfma_scale_layout(self.LAYOUT, [self.ROWS, 4])
        elements, exponents, factor = self._elements(stage), row_exponents[0], None
        if SIDE.scaling == "mx":
            exponents = self._mx_scales(stage, k, WHOLE)
        elif SIDE.scaling == "group":
            exponents, factor = self._group_scales(stage, k, gl.SliceLayout(1, BLOCKS))
            if SIDE.index:  # a lane feeds the instruction one row of weights, but gets the sums of four
                factor = self._group_scales(stage, k, gl.SliceLayout(0, self.LAYOUT.parent))[1][None, :]
            else:
                factor = gl.convert_layout(factor, gl.SliceLayout(1, self.LAYOUT.parent), assert_trivial=True)[:, None]
        if SIDE.scaling == "group" or SIDE.scaling == "folded row":
            exponents = exponents.to(gl.uint8)[:, None].broadcast_to(self.ROWS, 4)
        return elements, exponents, factor


@gluon.jit
def make_ring(
    operand: Operand,
    start: gl.tensor,
    length: gl.tensor,
    FIRST: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> Ring:
    SIDE: gl.constexpr = operand.SIDE
    THREADS: gl.constexpr = 64 * gl.num_warps()
    data = gl.allocate_shared_memory(gl.uint8, [STAGES, max(ROWS * SIDE.step_bytes // 16, THREADS), 16], _IN_ORDER)
    scales = ()
    if SIDE.scaling == "mx" or SIDE.scaling == "group":
        WORDS: gl.constexpr = max(ROWS * (2 if SIDE.scaling == "mx" else 1), THREADS)
        scales = gl.allocate_shared_memory(gl.int32, [STAGES, WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Ring(operand, data, scales, start, length, FIRST, ROWS, LAYOUT)
