"""Filling the ring of stages by TMA, and warming the L2 before the preceding kernel has ended.

`left` is (descriptor, descriptor of MXFP4's offsets or the same again, lines from one matrix to the next).
Matrices follow one another in one descriptor: lines past a matrix's end only feed outputs that are not stored.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .compat import tma_load
from .fragments import STEP, STRIP
from .overlap import prefetch_lines

_ROW_STEP_BYTES = gl.constexpr(STEP.value // 2)


@gluon.jit
def allocate_left(left: gl.tuple, STAGES: gl.constexpr, MODE: gl.constexpr) -> gl.tuple:
    lefts = gl.allocate_shared_memory(left[0].dtype, [STAGES] + left[0].block_shape, left[0].layout)
    if MODE.left == "e2m1":
        offsets = gl.allocate_shared_memory(left[1].dtype, [STAGES] + left[1].block_shape, left[1].layout)
    else:
        offsets = lefts
    return lefts, offsets


@gluon.jit
def load_left(
    left: gl.tuple,
    buffers: gl.tuple,
    index: gl.tensor,
    full: gl.shared_memory_descriptor,
    corner: gl.tuple,
    step: gl.tensor,
    wanted: gl.tensor,
    MODE: gl.constexpr,
) -> None:
    matrix, row = corner[0], corner[1]
    if MODE.packed:
        tma_load(left[0], [matrix * left[2] + row // STRIP, 4 * step, 0], full, buffers[0].index(index), wanted)
    else:
        tma_load(left[0], [matrix * left[2] + row, step * STEP], full, buffers[0].index(index), wanted)
    if MODE.left == "e2m1":
        tma_load(left[1], [gl.where(left[2] == 0, 0, matrix), step, row], full, buffers[1].index(index), wanted)


@gluon.jit
def prefetch_left(
    data: gl.tensor,
    left: gl.tuple,
    side: gl.tuple,
    corner: gl.tuple,
    first: gl.tensor,
    steps: gl.tensor,
    ROWS: gl.constexpr,
    MODE: gl.constexpr,
) -> None:
    """Some steps of a tile's left operand, which lies at `data`, and the scales that they need."""
    matrix, row = corner[0].to(gl.int64), corner[1]
    rows = gl.minimum(side[2] - row, ROWS)
    scales, strides = side[0] + matrix * side[1][0], side[1]
    SIZE: gl.constexpr = scales.dtype.element_ty.primitive_bitwidth // 8
    if MODE.packed:
        pitch, start, span = 4 * left[0].strides[0], first * STRIP * _ROW_STEP_BYTES, steps * STRIP * _ROW_STEP_BYTES
        line, lines, end = row // STRIP, gl.cdiv(rows, STRIP), pitch
    else:
        pitch, start, span = left[0].strides[0], first * STEP, steps * STEP
        line, lines, end = row, rows, left[0].shape[1]
    prefetch_lines(data + (matrix * left[2] + line) * pitch + start, pitch, lines, gl.minimum(span, end - start))
    if MODE.left == "e2m1":
        # The row factors, at which `scales` points, directly follow the last step's offsets.
        later, step_words = left[1].shape[1] - first, left[1].strides[1]
        prefetch_lines(scales - later * step_words + row, 4 * step_words, gl.minimum(steps, later), 4 * rows)
    elif MODE.rows.place == "step" and MODE.rows.block == 1:
        dense = (strides[2] == 1) & (steps > 0)
        prefetch_lines(scales + row.to(gl.int64) * strides[1], 0, dense.to(gl.int32), (rows - 1) * strides[1] * SIZE)
