"""The GEMM of both targets: find the tile, run the target's main loop on it, and store it. Then a split K's reduction.

What can depend on M, or would only multiply the compiles, is passed singly and left unspecialized, because Triton
specializes whatever is in a tuple.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .compiler import not_before, sched_barrier
from .epilogue import Output, column_terms, finish, gate_blocks, row_terms, store_layout, store_tile
from .limits import LONGEST_STRIDE
from .operands import Operand
from .scheduler import Assignment, Routing, assign

_LONGEST_K = gl.constexpr(LONGEST_STRIDE)
_SCALE_STRIDES = ("a_scale_matrix", "a_scale_row", "a_scale_word", "w_scale_matrix", "w_scale_row")


class Matrices(NamedTuple):
    """`strides` are the bytes between matrices and rows, and `scale_strides` are between matrices, rows and words."""

    data: gl.tensor
    strides: gl.tuple
    scale: gl.tensor
    scale_strides: gl.tuple


@gluon.jit
def _operand(
    given: Matrices, matrix: gl.tensor, top: gl.tensor, rows: gl.tensor, gather: gl.tensor, source_rows: gl.tensor,
    TRAITS: gl.constexpr,
) -> Operand:  # fmt: skip
    top = gl.to_tensor(top).to(gl.int64)
    if gather is not None:
        gather, top = gather + top, top * 0
    scale = None
    if given.scale is not None:
        scale = given.scale + matrix * given.scale_strides[0]
    return Operand(
        given.data.to(gl.pointer_type(gl.uint8)) + matrix * given.strides[0] + top * given.strides[1],
        gl.to_tensor(given.strides[1]),
        scale,
        gl.to_tensor(given.scale_strides[1]),
        gl.to_tensor(given.scale_strides[2]),
        top,
        gl.to_tensor(rows),
        gather,
        source_rows,
        TRAITS,
    )


@gluon.jit
def _weights(w: Matrices, matrix: gl.tensor, left: gl.tensor, N: gl.tensor, TRAITS: gl.constexpr) -> gl.tuple:
    """An operand for each of the weight's halves, which have `N` rows each."""
    halves: gl.tuple = (_operand(w, matrix, left, N - left, None, None, TRAITS.w),)
    if TRAITS.halves == 2:
        halves += (_operand(w, matrix, N + left, N - left, None, None, TRAITS.w),)
    return halves


@gluon.jit
def _origin(out: Output, top: gl.tensor, left: gl.tensor) -> gl.tensor:
    return out.data + top.to(gl.int64) * out.strides[1] + left.to(gl.int64) * out.strides[2]


@gluon.jit
def _store_zeros(
    origin: gl.tensor, strides: gl.tuple, rows: gl.tensor, columns: gl.tensor, HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr, LANES: gl.constexpr,
) -> None:  # fmt: skip
    TYPE: gl.constexpr = origin.dtype.element_ty
    BLOCK: gl.constexpr = WIDTH & -WIDTH
    zeros = gl.zeros((HEIGHT, BLOCK), TYPE, store_layout(BLOCK, TYPE.primitive_bitwidth, LANES, gl.num_warps()))
    for left in gl.static_range(0, WIDTH, BLOCK):
        store_tile(origin + left * strides[2], strides, zeros, rows, columns - left, LANES)


@gluon.jit(do_not_specialize=[*_SCALE_STRIDES, "a_rows", "M", "split_tiles"])
def gemm(
    a_data: gl.tensor, a_strides: gl.tuple, a_scale: gl.tensor,
    a_scale_matrix: gl.tensor, a_scale_row: gl.tensor, a_scale_word: gl.tensor,
    w_data: gl.tensor, w_strides: gl.tuple, w_scale: gl.tensor,
    w_scale_matrix: gl.tensor, w_scale_row: gl.tensor, w_scale_word: gl.tensor,
    out: Output, routing: Routing, a_rows: gl.tensor, M: gl.tensor, N: gl.tensor, K: gl.tensor, split_tiles: gl.tensor,
    TRAITS: gl.constexpr, ACTIVATION: gl.constexpr, GATE: gl.constexpr, SCHEDULE: gl.constexpr,
    MAIN_LOOP: gl.constexpr, TILE: gl.constexpr, NON_TEMPORAL: gl.constexpr,
) -> None:  # fmt: skip
    """`N` counts the rows of each of the weight's halves.

    With `split_tiles`, `out` takes the accumulators of each run of so many K tiles, as [batch, splits, M, N].
    `MAIN_LOOP` sums `length` of K from `start`, and returns the tile as a tuple of rows of equal blocks.
    """
    WIDTH: gl.constexpr = TILE.n // TRAITS.halves
    PAIRED: gl.constexpr = 1 if GATE is not None and TRAITS.halves == 1 else 0  # a shift: two columns give one
    tile: Assignment = assign(routing, M, gl.cdiv(N, WIDTH), TILE.m, SCHEDULE)
    if SCHEDULE.kind != "dense":
        if tile.rows <= 0:
            return
    matrix, left = tile.matrix.to(gl.int64), tile.column * WIDTH
    batch = matrix if SCHEDULE.kind == "dense" or SCHEDULE.kind == "counts" else matrix * 0
    if SCHEDULE.zero_rest:
        if tile.matrix == routing.matrices:
            origin = _origin(out, tile.top, left >> PAIRED)
            _store_zeros(origin, out.strides, tile.rows, (N - left) >> PAIRED, TILE.m, WIDTH >> PAIRED, SCHEDULE.lanes)
            return

    if split_tiles is None:
        start, length = gl.to_tensor(0), gl.to_tensor(K)
    else:  # counted in K tiles, the compiler sees that a start is aligned to 16 bytes even of 4-bit elements
        start = gl.program_id(1) * split_tiles * TILE.k
        length = gl.minimum(K - start, split_tiles * TILE.k)
    given = Matrices(a_data, a_strides, a_scale, (a_scale_matrix, a_scale_row, a_scale_word))
    a = _operand(given, batch, tile.a_top, tile.rows, routing.gather, a_rows, TRAITS.a)
    w = Matrices(w_data, w_strides, w_scale, (w_scale_matrix, w_scale_row, w_scale_word))
    halves = _weights(w, matrix, left, N, TRAITS)
    # The mask changes nothing, but shows the compiler that no offset along K is negative or overflows.
    blocks = MAIN_LOOP(a, halves, start, length & (_LONGEST_K - 1), TRAITS, TILE, NON_TEMPORAL)
    if TRAITS.halves == 2:  # their 64-bit origins are made again, as the loop has no scalar registers to keep them in
        matrix, left = not_before(tile.matrix).to(gl.int64), not_before(left)
        halves = _weights(w, matrix, left, N, TRAITS)

    LAYOUT: gl.constexpr = blocks[0][0].type.layout
    BLOCK_M: gl.constexpr = blocks[0][0].shape[0]
    BLOCK_N: gl.constexpr = blocks[0][0].shape[1]
    ACROSS: gl.constexpr = WIDTH // BLOCK_N
    OUT: gl.constexpr = out.data.dtype.element_ty
    origin, columns = _origin(out, tile.top, left >> PAIRED), (N - left) >> PAIRED
    rows: gl.tuple = ()
    if split_tiles is not None:
        origin += (batch * gl.num_programs(1) + gl.program_id(1)) * M * N
    else:
        origin += batch * out.strides[0]
        for i in gl.static_range(len(blocks)):
            rows += (row_terms(a, i * BLOCK_M + gl.arange(0, BLOCK_M, gl.SliceLayout(1, LAYOUT))),)
    for j in gl.static_range(ACROSS):  # by columns, so that few of their scales and biases are held at once
        n = j * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(0, LAYOUT))
        if split_tiles is None:
            terms = [column_terms(half, n, out, matrix) for half in halves]
        for i in gl.static_range(len(blocks)):
            if split_tiles is None:
                finished: gl.tuple = ()
                for half in gl.static_range(len(halves)):
                    finished += (finish(blocks[i][half * ACROSS + j], rows[i], terms[half], ACTIVATION, OUT),)
                y = gate_blocks(finished, GATE)
            else:
                y = blocks[i][j]
            offset = i * BLOCK_M * out.strides[1] + j * y.shape[1] * out.strides[2]
            height = not_before(tile.rows - i * BLOCK_M)  # or the rows' masks would be kept for later columns
            store_tile(origin + offset, out.strides, y, height, columns - j * y.shape[1], SCHEDULE.lanes)
            sched_barrier()  # interleaving the blocks would spill their masks


@gluon.jit(do_not_specialize=["a_scale_matrix", "a_scale_row", "M", "splits"])
def reduce_splits(
    partials: gl.tensor, a_scale: gl.tensor, a_scale_matrix: gl.tensor, a_scale_row: gl.tensor, w: Matrices,
    out: Output, M: gl.tensor, N: gl.tensor, splits: gl.tensor,
    TRAITS: gl.constexpr, ACTIVATION: gl.constexpr, GATE: gl.constexpr, LANES: gl.constexpr, WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """One wave finishes `WIDTH` columns of a row in each half. `partials` is dense: [batch, splits, M, halves * N]."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, WIDTH // LANES], [1, LANES], [1, 1], [1, 0])
    across, pitch = gl.cdiv(N, WIDTH), TRAITS.halves * N
    row, left = gl.program_id(0) // across, gl.program_id(0) % across * WIDTH
    matrix, m = (row // M).to(gl.int64), (row % M).to(gl.int64)
    n = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    given = Matrices(partials, (0, 0), a_scale, (a_scale_matrix, a_scale_row, 0))  # of which only the scales are read
    rows = row_terms(_operand(given, matrix, m, 1, None, None, TRAITS.a), gl.arange(0, 1, gl.SliceLayout(1, LAYOUT)))
    halves = _weights(w, matrix, left, N, TRAITS)
    finished: gl.tuple = ()
    for half in gl.static_range(len(halves)):
        first = partials + (matrix * splits * M + m) * pitch + halves[half].top + n[None, :]
        accumulator = gl.zeros((1, WIDTH), partials.dtype.element_ty, LAYOUT)
        for split in range(0, splits, 4):
            for i in gl.static_range(4):  # four loads in flight
                wanted = (n < N - left)[None, :] & (split + i < splits)
                accumulator += gl.load(first + (split + i).to(gl.int64) * M * pitch, wanted, 0)
        columns = column_terms(halves[half], n, out, matrix)
        finished += (finish(accumulator, rows, columns, ACTIVATION, out.data.dtype.element_ty),)
    y = gate_blocks(finished, GATE)
    PAIRED: gl.constexpr = 1 if y.shape[1] < WIDTH else 0
    column = (left >> PAIRED) + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
    origin = out.data + matrix * out.strides[0] + m * out.strides[1]
    gl.store(origin + column.to(gl.int64) * out.strides[2], y, column < N >> PAIRED)
