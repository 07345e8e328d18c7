"""From accumulators of [rows, columns] to the output: scales, bias, activation and stores.

A `bias` is a `Strided` of [matrix, N], or `()`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from narrowgemm_triton.device.epilogue import activate

from ..ptx.compat import barrier, tma_store
from ..ptx.fragments import WARPGROUP_ROWS, column_indices, row_indices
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
from .scheduler import Tile


class DirectOutput(NamedTuple):
    """An output that threads store to."""

    pointer: gl.tensor
    matrix_stride: gl.tensor
    row_stride: gl.tensor
    column_stride: gl.tensor


class StagedOutput(NamedTuple):
    """An output that TMA stores to, from a warpgroup's `buffers`."""

    descriptor: tma.tensor_descriptor
    buffers: gl.shared_memory_descriptor


class Factors(NamedTuple):
    """What the epilogue reads for a piece of a tile. Without a bias, `bias` is a scalar that is not used."""

    scales: OutputScales
    bias: gl.tensor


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
def _finish(accumulator: gl.tensor, factors: Factors, TRAITS: gl.constexpr) -> gl.tensor:
    ACTIVATION: gl.constexpr = TRAITS.activation
    y, last = apply_output_scales(accumulator, factors.scales, TRAITS)
    if len(factors.bias.shape) > 0:
        y = gl.fma(y, last, factors.bias.to(gl.float32).expand_dims(0 if TRAITS.swapped else 1))
    else:
        y *= last
    return activate(y, ACTIVATION)


@gluon.jit
def store_direct(out: DirectOutput, accumulator: gl.tensor, factors: Factors, tile: Tile, TRAITS: gl.constexpr) -> None:
    TYPE: gl.constexpr = out.pointer.dtype.element_ty
    y = accumulator if gl.int32 == TYPE else _finish(accumulator, factors, TRAITS).to(TYPE)
    origin = out.pointer + tile.matrix.to(gl.int64) * out.matrix_stride
    origin += tile.row.to(gl.int64) * out.row_stride
    origin += tile.column.to(gl.int64) * out.column_stride
    rows, columns = row_indices(y), column_indices(y)
    inside = (rows < tile.row_limit - tile.row)[:, None] & (columns < tile.column_limit - tile.column)[None, :]
    starts = origin + rows.to(gl.int64)[:, None] * out.row_stride
    gl.store(starts + columns.to(gl.int64)[None, :] * out.column_stride, y, inside)


@gluon.jit
def store_staged(
    out: StagedOutput, PASS: gl.constexpr, accumulator: gl.tensor, factors: Factors, tile: Tile, TRAITS: gl.constexpr
) -> None:
    """Through a buffer whose last store has finished. TMA clips at the tensor's edges, and not at the tile's limits."""
    y = _finish(accumulator, factors, TRAITS).to(out.descriptor.dtype)
    buffer = out.buffers.index(PASS % out.buffers.shape[0])
    tma.store_wait(out.buffers.shape[0] - 1)
    barrier()
    buffer.reshape(out.descriptor.block_shape[1:]).store(y if TRAITS.swapped else y.permute([1, 0]))
    hopper.fence_async_shared()
    barrier()
    origin = [tile.matrix, tile.row, tile.column] if TRAITS.swapped else [tile.matrix, tile.column, tile.row]
    tma_store(out.descriptor, origin, buffer)
