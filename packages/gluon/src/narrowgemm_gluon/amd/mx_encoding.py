"""Device code of the MX quantizers: scales from exponent bits, and elements by the conversion instructions."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import buffer_store, scaled_downcast

from narrowgemm_triton.device.scaling import choose_scale, is_finite, larger

from .operands import ldexp

_E8M0_ONE = gl.constexpr(127)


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
def encode_blocks(words: gl.tensor, TYPE: gl.constexpr, CODING: gl.constexpr, CLIPS: gl.constexpr) -> gl.tuple:
    """The uint32 [rows, blocks, 16 or 32] that hold floats, to bytes [rows, blocks, 16 or 32] and scale codes.

    `CLIPS` says whether the scale rule can leave a value above the largest element.
    """
    maximum = _largest_size(words, TYPE)
    codes, finite = choose_scale(maximum, CODING), is_finite(maximum)
    # Sources disagree on what the conversion makes of NaN, infinity and scale 255, so it never sees them.
    x = _values(gl.where(finite[:, :, None], words, 0), TYPE)
    divisors = gl.convert_layout(gl.where(finite, codes, _E8M0_ONE)[:, :, None], x.type.layout, assert_trivial=True)
    if CODING.element == "e2m1":
        data = scaled_downcast(x, divisors, "e2m1", 2)
    else:
        if CLIPS:  # unlike the fp4 conversion, these overflow to NaN or infinity
            limit = ldexp(gl.full_like(divisors, CODING.largest, dtype=gl.float32), divisors.to(gl.int32) - _E8M0_ONE)
            x = gl.clamp(x.to(gl.float32), -limit, limit)
        data = scaled_downcast(x, divisors, "e4m3" if CODING.element == "e4m3fn" else "e5m2", 2)
    return data.to(gl.uint8, bitcast=True), codes


@gluon.jit
def store_scales(corner: gl.tensor, offsets: gl.tensor, codes: gl.tensor, real: gl.tensor, stored: gl.tensor) -> None:
    """A tiled layout has places, `stored` but not `real`, that are padded with ones."""
    buffer_store(gl.where(real, codes, _E8M0_ONE), corner, offsets, stored)


@gluon.jit
def locate(ROWS: gl.constexpr, BLOCKS: gl.constexpr) -> gl.tuple:
    """This workgroup's matrix, first row and first block."""
    return gl.program_id(2).to(gl.int64), gl.program_id(1).to(gl.int64) * ROWS, gl.program_id(0) * BLOCKS
