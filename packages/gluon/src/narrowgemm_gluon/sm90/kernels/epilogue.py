"""From accumulators of [rows, columns] to the output: scales, bias, activation or gate, and stores.

A `bias` is a `Strided` of [matrix, N], or `()`. GATE is a `Gate` or None. Under one, the weight is in one of
`gate_layouts`, and the output has half as many rows, or columns if the tile is swapped.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from narrowgemm_triton.device.epilogue import activate, gated

from ..ptx.compat import barrier, tma_store
from ..ptx.fragments import WARPGROUP_ROWS, column_indices, row_indices
from .row_order import RUN, GateOrder
from .scales import (
    OutputScales,
    Scales,
    Strided,
    addresses,
    apply_output_scales,
    load_output_scales,
    prefetch_entries,
    prefetch_output_scales,
)
from .scheduler import Tile, transposed_if

# Rounding two values at once takes the full-rate instruction. One at a time would queue behind the exponentials.
_ROUND_TO_BFLOAT16 = gl.constexpr("""{
    .reg .b32 pair, low, high;
    cvt.rn.bf16x2.f32 pair, $3, $2; shl.b32 low, pair, 16; and.b32 high, pair, 0xFFFF0000;
    mov.b32 $0, low; mov.b32 $1, high;
}""")
_ROUND_TO_FLOAT16 = gl.constexpr("""{
    .reg .b32 pair; .reg .b16 low, high;
    cvt.rn.f16x2.f32 pair, $3, $2; mov.b32 {low, high}, pair;
    cvt.f32.f16 $0, low; cvt.f32.f16 $1, high;
}""")


class DirectOutput(NamedTuple):
    """An output that threads store to."""

    pointer: gl.tensor
    matrix_stride: gl.tensor
    row_stride: gl.tensor
    column_stride: gl.tensor


class StagedOutput(NamedTuple):
    """An output that TMA stores to, from a warpgroup's `buffers`. Its matrices are `matrix_tokens` apart."""

    descriptor: tma.tensor_descriptor
    buffers: gl.tuple
    matrix_tokens: gl.tensor


class Factors(NamedTuple):
    """What the epilogue reads for a piece of a tile. Without a bias, `bias` is a scalar that is not used."""

    scales: OutputScales
    bias: gl.tensor


@gluon.jit
def staged_output(descriptor: tma.tensor_descriptor, matrix_tokens: gl.tensor, BUFFERS: gl.constexpr) -> StagedOutput:
    """The buffers are allocated apart, or Triton would put a barrier between the stores to any two."""
    buffers: gl.tuple = ()
    for _ in gl.static_range(BUFFERS):
        buffers += (gl.allocate_shared_memory(descriptor.dtype, descriptor.block_shape, descriptor.layout),)
    return StagedOutput(descriptor, buffers, matrix_tokens)


@gluon.jit
def in_order(bias: Strided, order: GateOrder) -> Strided:
    """A kernel takes the two apart, because Triton 3.6 loses the inner constants of an argument that has both."""
    if len(bias) > 0:
        bias = Strided(bias.pointer, bias.matrix_stride, bias.row_stride, (), order)
    return bias


@gluon.jit
def prefetch_factors(scales: Scales, bias: Strided, tile: Tile, TRAITS: gl.constexpr) -> None:
    prefetch_output_scales(scales, tile, TRAITS)
    if len(bias) > 0 and TRAITS.swapped:
        prefetch_entries(bias, tile.matrix, tile.column, tile.column_limit, TRAITS.width, 1)
    elif len(bias) > 0:
        prefetch_entries(bias, tile.matrix, tile.row, tile.row_limit, WARPGROUP_ROWS, 1)


@gluon.jit
def load_factors(like: gl.tensor, scales: Scales, bias: Strided, tile: Tile, TRAITS: gl.constexpr) -> Factors:
    """For a piece of the accumulator of the shape of `like`, which starts at the tile's origin."""
    codes, biases = load_output_scales(like, scales, tile, TRAITS), gl.to_tensor(0)
    if len(bias) > 0:
        if TRAITS.swapped:
            first, indices, limit = tile.column, column_indices(like), tile.column_limit
        else:
            first, indices, limit = tile.row, row_indices(like), tile.row_limit
        biases = gl.load(addresses(bias, tile.matrix, first, indices, 1), indices < limit - first, 0)
    return Factors(codes, biases)


@gluon.jit
def _finish(
    accumulator: gl.tensor, factors: Factors, TYPE: gl.constexpr, GATE: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tensor:
    ACTIVATION: gl.constexpr = TRAITS.activation
    y, last = apply_output_scales(accumulator, factors.scales, TRAITS)
    if len(factors.bias.shape) > 0:
        y = gl.fma(y, last, factors.bias.to(gl.float32).expand_dims(0 if TRAITS.swapped else 1))
    else:
        y *= last
    if GATE is not None:
        ROWS: gl.constexpr = WARPGROUP_ROWS if TRAITS.swapped else WARPGROUP_ROWS // 2
        COLUMNS: gl.constexpr = y.shape[1] // 2 if TRAITS.swapped else y.shape[1]
        if TRAITS.swapped:
            g, u = gl.split(y.reshape([ROWS, COLUMNS // RUN, 2, RUN]).permute([0, 1, 3, 2]))
        else:
            g, u = gl.split(y.reshape([ROWS // RUN, 2, RUN, COLUMNS]).permute([0, 2, 3, 1]))
        if gl.float32 != TYPE:
            PROGRAM: gl.constexpr = _ROUND_TO_BFLOAT16 if gl.bfloat16 == TYPE else _ROUND_TO_FLOAT16
            g, u = gl.inline_asm_elementwise(PROGRAM, "=f,=f,f,f", [g, u], (gl.float32, gl.float32), True, 1)
        y = gated(g, u, GATE).reshape([ROWS, COLUMNS])
    return activate(y, ACTIVATION).to(TYPE)


@gluon.jit
def _in_output(tile: Tile, GATE: gl.constexpr, TRAITS: gl.constexpr) -> Tile:
    if GATE is not None and TRAITS.swapped:
        tile = Tile(tile.matrix, tile.row, tile.column // 2, tile.row_limit, tile.column_limit // 2)
    elif GATE is not None:
        tile = Tile(tile.matrix, tile.row // 2, tile.column, tile.row_limit // 2, tile.column_limit)
    return tile


@gluon.jit
def store_direct(
    out: DirectOutput, accumulator: gl.tensor, factors: Factors, tile: Tile, GATE: gl.constexpr, TRAITS: gl.constexpr
) -> None:
    TYPE: gl.constexpr = out.pointer.dtype.element_ty
    y = accumulator if gl.int32 == TYPE else _finish(accumulator, factors, TYPE, GATE, TRAITS)
    tile = _in_output(tile, GATE, TRAITS)
    origin = out.pointer + tile.matrix.to(gl.int64) * out.matrix_stride
    origin += tile.row.to(gl.int64) * out.row_stride
    origin += tile.column.to(gl.int64) * out.column_stride
    rows, columns = row_indices(y), column_indices(y)
    inside = (rows < tile.row_limit - tile.row)[:, None] & (columns < tile.column_limit - tile.column)[None, :]
    starts = origin + rows.to(gl.int64)[:, None] * out.row_stride
    gl.store(starts + columns.to(gl.int64)[None, :] * out.column_stride, y, inside)


@gluon.jit
def _origin(out: StagedOutput, tile: Tile, RAGGED: gl.constexpr, GATE: gl.constexpr, TRAITS: gl.constexpr) -> gl.tuple:
    """TMA clips a store at the tensor's edges alone.

    To clip at a group's last token, a RAGGED descriptor has the axes [end, place, row], where `place` has a buffer's W
    entries and stands for the token `end - W + place`. So a store from place `W - count` on writes the `count` tokens
    before `end`, and no others.
    """
    tile, W = transposed_if(_in_output(tile, GATE, TRAITS), TRAITS.swapped), out.descriptor.block_shape[1]
    if RAGGED:
        count = gl.minimum(gl.maximum(tile.column_limit - tile.column, 0), W)
        origin = (tile.matrix * out.matrix_tokens + tile.column + count, W - count, tile.row)
    else:
        origin = (tile.matrix, tile.column, tile.row)
    return origin


@gluon.jit
def store_staged(
    out: StagedOutput, pieces: gl.tuple, factors: gl.tuple, tiles: gl.tuple,
    RAGGED: gl.constexpr, GATE: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """Pieces of an accumulator, each with its factors and its tile, through buffers whose last stores have finished.

    If each piece has a buffer of its own, they share one wait and one fence.
    """
    BUFFERS: gl.constexpr = len(out.buffers)
    TOGETHER: gl.constexpr = BUFFERS if len(pieces) == BUFFERS else 1
    for first in gl.static_range(0, len(pieces), TOGETHER):
        for i in gl.static_range(first, first + TOGETHER):
            y = _finish(pieces[i], factors[i], out.descriptor.dtype, GATE, TRAITS)
            if i == first:
                tma.store_wait(BUFFERS - TOGETHER)
                barrier()
            buffer = out.buffers[i % BUFFERS].reshape(out.descriptor.block_shape[1:])
            buffer.store(y if TRAITS.swapped else y.permute([1, 0]))
        hopper.fence_async_shared()
        barrier()
        for i in gl.static_range(first, first + TOGETHER):
            tma_store(out.descriptor, _origin(out, tiles[i], RAGGED, GATE, TRAITS), out.buffers[i % BUFFERS])


@gluon.jit
def zero_tokens(
    out: DirectOutput, first: gl.tensor, limit: gl.tensor, step: gl.tensor, rows: gl.tensor, TRAITS: gl.constexpr
) -> None:
    """The `rows` outputs of every `step`th token, in an output of one matrix."""
    if TRAITS.swapped:
        out = DirectOutput(out.pointer, out.matrix_stride, out.column_stride, out.row_stride)
    AT_ONCE: gl.constexpr = 1024
    indices = gl.arange(0, AT_ONCE, gl.BlockedLayout([1], [32], [4], [0]))
    for column in range(first, limit, step):
        for row in range(0, rows, AT_ONCE):
            offsets = (
                gl.to_tensor(column).to(gl.int64) * out.column_stride + (row + indices).to(gl.int64) * out.row_stride
            )
            gl.store(out.pointer + offsets, 0, row + indices < rows)
