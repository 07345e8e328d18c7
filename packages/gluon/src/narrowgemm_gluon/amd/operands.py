"""Device code: the rows of an operand that one workgroup multiplies, and their scales."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgemm_triton.device.elements import decode

from .compiler import aggregate, ldexp, uniform

E8M0_ONE = gl.constexpr(127)
_MOST_FOLDED = gl.constexpr(32)


@aggregate
class Operand:
    """`data` is at the tile's first row, `top`, and `rows` counts from there to the last that it may read.

    With `gather`, `top` is 0, and row i of the tile is row `gather[i]` of the matrix, which has `source_rows`.
    `scale` is at the matrix's start. Scales that change along K have strides in 32-bit words.
    """

    data: gl.tensor
    row_stride: gl.tensor
    scale: gl.base_value  # or None, like `gather` and `source_rows`
    scale_row_stride: gl.tensor
    scale_word_stride: gl.tensor
    top: gl.tensor
    rows: gl.tensor
    gather: gl.base_value
    source_rows: gl.base_value
    TRAITS: gl.constexpr


@gluon.jit
def source_rows(operand: Operand, rows: gl.tensor) -> gl.tensor:
    """Where rows of the tile lie, from `top`. Those past its end repeat the last, which is cheaper than a mask."""
    rows = gl.minimum(rows, operand.rows - 1)
    if operand.gather is not None:
        rows = gl.minimum(gl.maximum(gl.load(operand.gather + rows), 0), operand.source_rows - 1).to(gl.int32)
    return rows


@gluon.jit
def scale_words(operand: Operand) -> gl.tensor:
    """The address of the first word of the tile's first row of scales."""
    first_row = operand.top // operand.TRAITS.block_rows
    return operand.scale.to(gl.pointer_type(gl.int32)) + first_row * operand.scale_row_stride


@gluon.jit
def row_scales(operand: Operand, rows: gl.tensor) -> gl.tensor:
    """In float32, for rows of the tile whose scales cover all of K."""
    codes = gl.load(operand.scale + (operand.top + source_rows(operand, rows)) * operand.scale_row_stride)
    return decode(codes, operand.TRAITS.scale)


@gluon.jit
def split_exponent(scale: gl.tensor) -> gl.tuple:
    """An e8m0 code, and the factor near 1 that remains. A product of two whole scales could leave float32's range."""
    code = (scale.to(gl.int32, bitcast=True) >> 23) & 255
    return code, ldexp(scale, E8M0_ONE - code)


@gluon.jit
def fold_exponent(scale: gl.tensor) -> gl.tuple:
    """An e8m0 code for the matrix instruction, and the factor that remains.

    Two elements multiply to between 2^-32 and 2^32, so only that far can a product of two scales lie outside float32's
    range while the true product lies inside. Folding that much of one scale spares the other from being split at all.
    """
    code = (scale.to(gl.int32, bitcast=True) >> 23) & 255
    code = gl.minimum(gl.maximum(code, E8M0_ONE - _MOST_FOLDED), E8M0_ONE + _MOST_FOLDED)
    if code.numel == 1:  # the scalar unit can go on with a scale that all rows share
        code = uniform(code)
    return code, ldexp(scale, E8M0_ONE - code)
