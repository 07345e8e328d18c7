"""Device code: the rows of an operand that one workgroup multiplies, and their scales."""

from typing import Any, TypeVar, dataclass_transform

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.core import builtin, extern_elementwise

from narrowgemm_triton.device.elements import decode

from .sides import Side

_Fields = TypeVar("_Fields")


@dataclass_transform(frozen_default=True)
def aggregate(fields: type[_Fields]) -> type[_Fields]:
    """Gluon's own, with the constructor that it makes shown to type checkers."""
    made: type[_Fields] = gluon.aggregate(fields)
    return made


@gluon.constexpr_function
def register_type(side: Side) -> gl.dtype:
    """The type in which the matrix instruction takes this side."""
    return {"e4m3": gl.float8e4nv, "e5m2": gl.float8e5, "int8": gl.int8, "e2m1": gl.uint8}[side.matrix_type]


@gluon.constexpr_function
def sum_type(side: Side) -> gl.dtype:
    return gl.int32 if side.element == "int8" else gl.float32


@builtin
def intrinsic(name: gl.constexpr, operands: gl.tuple, _semantic: Any = None) -> gl.tensor:
    """An LLVM intrinsic whose result is like its first operand. Unlike inline assembly, it gets hazard spacing."""
    tensors = [_semantic.to_tensor(operand) for operand in operands]
    signature = {tuple(tensor.dtype for tensor in tensors): (name.value, tensors[0].dtype)}
    return extern_elementwise("", "", tensors, signature, is_pure=True, _semantic=_semantic)


@gluon.jit
def ldexp(values: gl.tensor, exponents: gl.tensor) -> gl.tensor:
    return intrinsic("llvm.ldexp.f32.i32", (values, exponents))


@gluon.jit
def split_scale(scale: gl.tensor) -> gl.tuple:
    """An e8m0 code, and the factor near 1 that remains. A product of two whole scales could leave float32's range."""
    code = (scale.to(gl.int32, bitcast=True) >> 23) & 255
    return code, ldexp(scale, 127 - code)


@aggregate
class Operand:
    """`data` is at the tile's first row, `top`, and `rows` counts from there to the matrix's end.

    `scale` is at the matrix's start. Scales that change along K have strides in 32-bit words.
    """

    data: gl.tensor
    row_stride: gl.tensor
    scale: gl.tensor
    scale_row_stride: gl.tensor
    scale_word_stride: gl.tensor
    top: gl.tensor
    rows: gl.tensor
    SIDE: gl.constexpr

    @gluon.jit
    def scale_words(self) -> gl.tensor:
        """The address of the first word of the tile's first row of scales."""
        return self.scale.to(gl.pointer_type(gl.int32)) + self.top // self.SIDE.block_rows * self.scale_row_stride


@gluon.jit
def load_lines(source: gl.tuple, lines: gl.tensor, count: gl.tensor) -> gl.tensor:
    """From an address and a stride. Lines past the end repeat the last, since a mask would cost a branch each."""
    return gl.load(source[0] + gl.minimum(lines, count - 1) * source[1])


@gluon.jit
def row_scales(scales: gl.tuple, rows: gl.tensor, count: gl.tensor, TYPE: gl.constexpr) -> gl.tuple:
    """`split_scale` of scales that cover whole rows."""
    return split_scale(decode(load_lines(scales, rows, count), TYPE))
