"""Device code of the MX quantizers: scales from exponent bits, and elements by the conversion instructions."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import buffer_store

from narrowgemm_triton.device.scaling import choose_scale, is_finite, larger

from .compiler import TRITON_3_9, intrinsic, ldexp
from .operands import E8M0_ONE


@gluon.jit
def _values(words: gl.tensor, TYPE: gl.constexpr) -> gl.tensor:
    if TYPE.primitive_bitwidth == 16:
        words = gl.join(words.to(gl.uint16), (words >> 16).to(gl.uint16)).reshape(words.shape[0], words.shape[1], 32)
    return words.to(TYPE, bitcast=True)


@gluon.jit
def _largest_size(words: gl.tensor, TYPE: gl.constexpr) -> gl.tensor:
    """Magnitudes order as integers do, with NaN on top. Each lane finishes its own 32 bytes first."""
    runs = words.reshape(words.shape[0], words.shape[1], words.shape[2] // 8, 8)
    if gl.float32 == TYPE:
        size = gl.max(gl.max(runs & 0x7FFFFFFF, 3), 2).to(gl.float32, bitcast=True)
    else:
        sizes = runs & 0x7FFF7FFF
        size = gl.max(gl.maximum(gl.max(sizes, 3) >> 16, gl.reduce(sizes.to(gl.uint16), 3, larger)), 2)
        size = size.to(gl.uint16).to(TYPE, bitcast=True).to(gl.float32)
    return gl.convert_layout(size, gl.SliceLayout(2, words.type.layout), assert_trivial=True)


@gluon.jit
def _downcast(x: gl.tensor, codes: gl.tensor, TYPE: gl.constexpr) -> gl.tensor:
    """[rows, blocks, 32] over the e8m0 scales [rows, blocks, 1]. Before Triton 3.9 the fp4 conversion is gfx950's."""
    if TRITON_3_9:
        data = gl.amd.cdna4.scaled_downcast(x, codes, TYPE, 2)
    elif TYPE == "e2m1":
        even, odd = gl.split(x.to(gl.float32).reshape(x.shape[0], x.shape[1], 16, 2))
        scales = (codes.to(gl.int32) << 23).to(gl.float32, bitcast=True)
        scales = gl.convert_layout(scales, even.type.layout, assert_trivial=True).broadcast_to(even.shape)
        zeros = gl.zeros_like(even, dtype=gl.int32)
        data = intrinsic("llvm.amdgcn.cvt.scalef32.pk.fp4.f32", (zeros, even, odd, scales, 0)).to(gl.uint8)
    else:
        data = ldexp(x.to(gl.float32), E8M0_ONE - codes.to(gl.int32)).to(
            gl.float8e4nv if TYPE == "e4m3" else gl.float8e5
        )
    return data


@gluon.jit
def encode_blocks(words: gl.tensor, TYPE: gl.constexpr, FORMAT: gl.constexpr, CLIPS: gl.constexpr) -> gl.tuple:
    """The uint32 [rows, blocks, 16 or 32] that hold floats, to bytes [rows, blocks, 16 or 32] and scale codes.

    `CLIPS` says whether the scale rule can leave a value above the largest element.
    """
    maximum = _largest_size(words, TYPE)
    codes, finite = choose_scale(maximum, FORMAT), is_finite(maximum)
    # Sources disagree on what the conversion makes of NaN, infinity and scale 255, so it never sees them.
    x = _values(gl.where(finite[:, :, None], words, 0), TYPE)
    divisors = gl.convert_layout(gl.where(finite, codes, E8M0_ONE)[:, :, None], x.type.layout, assert_trivial=True)
    if FORMAT.element == "e2m1":
        data = _downcast(x, divisors, "e2m1")
    else:
        if CLIPS:  # unlike the fp4 conversion, these overflow to NaN or infinity
            limit = ldexp(gl.full_like(divisors, FORMAT.largest, dtype=gl.float32), divisors.to(gl.int32) - E8M0_ONE)
            x = gl.clamp(x.to(gl.float32), -limit, limit)
        data = _downcast(x, divisors, "e4m3" if FORMAT.element == "e4m3fn" else "e5m2")
    return data.to(gl.uint8, bitcast=True), codes


@gluon.jit
def store_scales(origin: gl.tensor, offsets: gl.tensor, codes: gl.tensor, real: gl.tensor, stored: gl.tensor) -> None:
    """A tiled layout has places, `stored` but not `real`, that are padded with ones."""
    buffer_store(gl.where(real, codes, E8M0_ONE), origin, offsets, stored)


@gluon.jit
def store_plain_scales(
    first_row: gl.tensor, strides: gl.tuple, left: gl.tensor, row: gl.tensor, block: gl.tensor, codes: gl.tensor,
    real: gl.tensor,
) -> None:  # fmt: skip
    """`strides` are between rows and between blocks. The second is None if it is 1."""
    if strides[1] is not None:
        left, block = left.to(gl.int64) * strides[1], block * strides[1]
    buffer_store(codes, first_row + left, row * strides[0] + block, real)


@gluon.jit
def locate(ROWS: gl.constexpr, BLOCKS: gl.constexpr) -> gl.tuple:
    """This workgroup's matrix, first row and first block."""
    return gl.program_id(2).to(gl.int64), gl.program_id(1).to(gl.int64) * ROWS, gl.program_id(0) * BLOCKS
