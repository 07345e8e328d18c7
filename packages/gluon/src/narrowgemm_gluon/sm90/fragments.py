"""How wgmma's sums and register operands lie in a warpgroup's threads."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import strips

STRIP = gl.constexpr(strips.STRIP)
STEP = gl.constexpr(strips.STEP)


@gluon.constexpr_function
def sum_layout(columns: int, operand_bytes: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32 // operand_bytes])


@gluon.constexpr_function
def operand_layout(columns: int, operand_bytes: int) -> Any:
    return gl.DotOperandLayout(0, sum_layout(columns, operand_bytes), 4 // operand_bytes)


@gluon.constexpr_function
def unswizzled(rank: int) -> Any:
    return gl.SwizzledSharedLayout(1, 1, 1, list(reversed(range(rank))))


@gluon.jit
def zero_sum(COLUMNS: gl.constexpr, MODE: gl.constexpr) -> gl.tensor:
    TYPE: gl.constexpr = gl.int32 if MODE.right == "int8" else gl.float32
    return gl.full([STRIP, COLUMNS], 0, TYPE, sum_layout(COLUMNS, MODE.right_bytes))


@gluon.jit
def row_indices(like: gl.tensor) -> gl.tensor:
    return gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))


@gluon.jit
def column_indices(like: gl.tensor) -> gl.tensor:
    return gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))


@gluon.jit
def halves(total: gl.tensor, MODE: gl.constexpr) -> gl.tuple:
    HALF: gl.constexpr = total.shape[1] // 2
    LAYOUT: gl.constexpr = sum_layout(HALF, MODE.right_bytes)
    left, right = gl.split(total.reshape([STRIP, 2, HALF]).permute([0, 2, 1]))
    return gl.convert_layout(left, LAYOUT, assert_trivial=True), gl.convert_layout(right, LAYOUT, assert_trivial=True)


@gluon.jit
def join_four(parts: gl.tuple) -> gl.tensor:
    """Four like tensors as one, with two more axes that count them in order."""
    return gl.join(gl.join(parts[0], parts[2]), gl.join(parts[1], parts[3]))
