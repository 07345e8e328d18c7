"""How wgmma's accumulators and register operands lie in a warpgroup's threads.

Gluon's tensors are powers of two, so an accumulator of any other width is a tuple of chunks.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import traits

WARPGROUP_ROWS = gl.constexpr(traits.WARPGROUP_ROWS)
K_TILE = gl.constexpr(traits.K_TILE)
CHUNK = gl.constexpr(8)  # columns of an accumulator that put four registers in each thread


@gluon.constexpr_function
def accumulator_layout(columns: int, operand_bytes: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32 // operand_bytes])


@gluon.constexpr_function
def operand_layout(columns: int, operand_bytes: int) -> Any:
    return gl.DotOperandLayout(0, accumulator_layout(columns, operand_bytes), 4 // operand_bytes)


@gluon.constexpr_function
def unswizzled(rank: int) -> Any:
    return gl.SwizzledSharedLayout(1, 1, 1, list(reversed(range(rank))))


@gluon.jit
def zero_accumulator(COLUMNS: gl.constexpr, TRAITS: gl.constexpr) -> gl.tensor:
    TYPE: gl.constexpr = gl.int32 if TRAITS.b_type == "int8" else gl.float32
    return gl.full([WARPGROUP_ROWS, COLUMNS], 0, TYPE, accumulator_layout(COLUMNS, TRAITS.b_bytes))


@gluon.jit
def row_indices(like: gl.tensor) -> gl.tensor:
    return gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))


@gluon.jit
def column_indices(like: gl.tensor) -> gl.tensor:
    return gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))


@gluon.jit
def zero_chunks(COLUMNS: gl.constexpr, TRAITS: gl.constexpr) -> gl.tuple:
    return (zero_accumulator(CHUNK, TRAITS),) * (COLUMNS // CHUNK)


@gluon.jit
def slice_columns(chunks: gl.tuple, START: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tuple:
    return chunks[START // CHUNK : (START + COLUMNS) // CHUNK]


@gluon.jit
def joined(chunks: gl.tuple, TRAITS: gl.constexpr) -> gl.tensor:
    """A power of two of chunks as one tensor."""
    if len(chunks) == 1:
        whole = chunks[0]
    else:
        COLUMNS: gl.constexpr = len(chunks) * CHUNK
        pair = gl.join(joined(chunks[: len(chunks) // 2], TRAITS), joined(chunks[len(chunks) // 2 :], TRAITS))
        whole = pair.permute([0, 2, 1]).reshape([WARPGROUP_ROWS, COLUMNS])
        whole = gl.convert_layout(whole, accumulator_layout(COLUMNS, TRAITS.b_bytes), assert_trivial=True)
    return whole


@gluon.jit
def chunks_of(whole: gl.tensor, TRAITS: gl.constexpr) -> gl.tuple:
    if whole.shape[1] == CHUNK:
        chunks: gl.tuple = (gl.convert_layout(whole, accumulator_layout(CHUNK, TRAITS.b_bytes), assert_trivial=True),)
    else:
        low, high = gl.split(whole.reshape([WARPGROUP_ROWS, 2, whole.shape[1] // 2]).permute([0, 2, 1]))
        chunks = chunks_of(low, TRAITS) + chunks_of(high, TRAITS)
    return chunks


@gluon.jit
def stacked(parts: gl.tuple) -> gl.tensor:
    """One, two or four like tensors as one, with a further axis for each bit of their index, the highest first."""
    if len(parts) == 1:
        whole = parts[0]
    elif len(parts) == 2:
        whole = gl.join(parts[0], parts[1])
    else:
        whole = gl.join(gl.join(parts[0], parts[2]), gl.join(parts[1], parts[3]))
    return whole
