"""A first pass for activations that wgmma cannot read as they lie: another type, or rows that TMA cannot address."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgemm_triton.device.elements import decode

from ..ptx.pdl import grid_dependency_wait, launch_dependents
from .scales import Strided

ROWS = gl.constexpr(8)
COLUMNS = gl.constexpr(512)
_RUN = gl.constexpr(8)  # a thread's elements in a row: one store, and part of one block, so threads trade nothing


@gluon.jit
def _indices(LENGTH: gl.constexpr) -> gl.tuple:
    """Along each axis of [row, run, element], for runs of LENGTH."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, LENGTH], [1, 32, 1], [2, 2, 1], [2, 1, 0])
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    runs = gl.arange(0, COLUMNS // _RUN, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    return rows, runs, gl.arange(0, LENGTH, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]


@gluon.jit(do_not_specialize=["M"])
def upcast_activations(
    data: gl.tensor, strides: gl.tuple, scales: Strided, out: gl.tensor,
    M: gl.tensor, K: gl.tensor, pitch: gl.tensor, CODING: gl.constexpr, CONVERT: gl.constexpr,
    FOLD: gl.constexpr,
) -> None:  # fmt: skip
    """Into dense rows of `pitch` elements. If FOLD, block scales are multiplied in, which bf16 holds exactly."""
    ELEMENT: gl.constexpr = CODING.element
    SCALE: gl.constexpr = CODING.scale
    PER_BYTE: gl.constexpr = CODING.per_byte
    launch_dependents()  # the GEMM that follows waits for this kernel, so it may start even before this one may
    down, across = gl.cdiv(M, ROWS), gl.cdiv(K, COLUMNS)
    row_tile, first = gl.program_id(0) // across, gl.program_id(0) % across * COLUMNS
    matrix, top = (row_tile // down).to(gl.int64), (row_tile % down).to(gl.int64) * ROWS

    rows, runs, stored = _indices(_RUN // PER_BYTE)
    stored += first // PER_BYTE + runs * (_RUN // PER_BYTE)
    data += matrix * strides[0] + (top + rows) * strides[1] + stored.to(gl.int64) * strides[2]
    present = (top + rows < M) & (stored < K // PER_BYTE)
    rows, runs, elements = _indices(_RUN)
    rows, starts = top + rows, first + runs * _RUN
    group = (starts // (CODING.block_columns if FOLD else 1)).to(gl.int64)
    scale = scales.pointer + (matrix * scales.matrix_stride + rows * scales.row_stride + group * scales.group_stride)
    out += (matrix * M + rows) * pitch + (starts + elements)

    grid_dependency_wait()
    values = gl.load(data, present, 0)
    if FOLD:
        factors = decode(gl.load(scale, (rows < M) & (starts < K), 0), SCALE)
    if PER_BYTE == 2:
        values = gl.join(values & 15, values >> 4).reshape(out.shape)
        values = gl.convert_layout(values, out.type.layout, assert_trivial=True)
    if CONVERT:
        values = decode(values, ELEMENT)
        values = (values * factors if FOLD else values).to(out.dtype.element_ty)
    gl.store(out, values.to(out.dtype.element_ty, bitcast=True), (rows < M) & (starts + elements < pitch))
