"""The GEMM of both architectures: find the tile, run the architecture's main loop on it, and store it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .epilogue import finish, line_terms, store_tile
from .limits import LONGEST_STRIDE
from .operands import Operand, intrinsic

_LONGEST_K = gl.constexpr(LONGEST_STRIDE)
_CHIPLETS = gl.constexpr(8)  # workgroups are dealt to them in turn, and each has its own L2
_BAND = gl.constexpr(4)  # tiles down M that run together, so that they share weights in that cache


@gluon.jit
def _scalar(index: gl.tensor) -> gl.tensor:
    """Division runs on the vector unit, and all the address arithmetic that follows would stay there."""
    return intrinsic("llvm.amdgcn.readfirstlane.i32", (index,)).to(gl.int64)


@gluon.jit
def _locate(M: gl.tensor, N: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """This workgroup's matrix, first row and first column. Each chiplet gets a run of neighbouring tiles."""
    workgroup, workgroups = gl.program_id(0).to(gl.uint32), gl.num_programs(0).to(gl.uint32)
    chiplet = workgroup % _CHIPLETS
    tile = chiplet * (workgroups // _CHIPLETS) + gl.minimum(chiplet, workgroups % _CHIPLETS) + workgroup // _CHIPLETS
    down, across = gl.cdiv(M, TILE.m).to(gl.uint32), gl.to_tensor(gl.cdiv(N, TILE.n)).to(gl.uint32)
    matrix, tile = tile // (down * across), tile % (down * across)
    band_top, in_band = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
    height = gl.minimum(down - band_top, _BAND)
    return _scalar(matrix), _scalar(band_top + in_band % height) * TILE.m, _scalar(in_band // height) * TILE.n


@gluon.jit
def _operand(
    data: gl.tensor, strides: gl.tuple, scale: gl.tensor, scale_strides: gl.tuple, matrix: gl.tensor, top: gl.tensor,
    rows: gl.tensor, SIDE: gl.constexpr,
) -> Operand:  # fmt: skip
    return Operand(
        data + matrix * strides[0] + top * strides[1],
        gl.to_tensor(strides[1]),
        scale + matrix * scale_strides[0],
        gl.to_tensor(scale_strides[1]),
        gl.to_tensor(scale_strides[2]),
        top,
        (rows - top).to(gl.int32),
        SIDE,
    )


@gluon.jit(do_not_specialize=["a_scale_matrix", "a_scale_row", "a_scale_word", "M", "split_steps"])
def gemm(
    a_data: gl.tensor, a_strides: gl.tuple, a_scale: gl.tensor,
    a_scale_matrix: gl.tensor, a_scale_row: gl.tensor, a_scale_word: gl.tensor, A: gl.constexpr,
    w_data: gl.tensor, w_strides: gl.tuple, w_scale: gl.tensor, w_scale_strides: gl.tuple, W: gl.constexpr,
    out: gl.tensor, out_strides: gl.tuple, bias: gl.tensor, bias_strides: gl.tuple, ACTIVATION: gl.constexpr,
    M: gl.tensor, N: gl.tensor, K: gl.tensor, split_steps: gl.tensor,
    MAIN_LOOP: gl.constexpr, TILE: gl.constexpr, LANES: gl.constexpr, PARTIAL: gl.constexpr,
) -> None:  # fmt: skip
    """With `PARTIAL`, `out` takes the unfinished sums of each `split_steps` along K, as [batch, splits, M, N].

    `MAIN_LOOP` sums `length` of K from `start`, and returns the tile as a tuple of rows of equal blocks.
    The strides of `a_scale` can depend on M, and come singly because Triton specializes whatever is in a tuple.
    """
    matrix, top, left = _locate(M, N, TILE)
    a = _operand(a_data, a_strides, a_scale, (a_scale_matrix, a_scale_row, a_scale_word), matrix, top, M, A)
    w = _operand(w_data, w_strides, w_scale, w_scale_strides, matrix, left, N, W)
    if PARTIAL:
        start = gl.program_id(1) * split_steps * A.step
        length = gl.minimum(K - start, split_steps * A.step)
        out += (matrix * gl.num_programs(1) + gl.program_id(1)) * M * N
    else:
        start, length = gl.to_tensor(0), K
        out += matrix * out_strides[0]
    # The mask changes nothing, but shows the compiler that no offset along K is negative or overflows.
    blocks = MAIN_LOOP(a, w, start, length & (_LONGEST_K - 1), TILE)
    if bias is not None:
        bias += matrix * bias_strides[0]

    LAYOUT: gl.constexpr = blocks[0][0].type.layout
    HEIGHT: gl.constexpr = blocks[0][0].shape[0]
    WIDTH: gl.constexpr = blocks[0][0].shape[1]
    rows: gl.tuple = ()
    for i in gl.static_range(len(blocks)):
        m = top + i * HEIGHT + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))
        rows += (line_terms((a.scale, a.scale_row_stride), (None, 0), m, M, A),)
    for j in gl.static_range(len(blocks[0])):  # by columns, so that few of their scales and biases are held at once
        n = left + j * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
        columns = line_terms((w.scale, w.scale_row_stride), (bias, bias_strides[1]), n, N, W)
        for i in gl.static_range(len(blocks)):
            y = blocks[i][j] if PARTIAL else finish(blocks[i][j], rows[i], columns, ACTIVATION, out.dtype.element_ty)
            corner = out + (top + i * HEIGHT) * out_strides[1] + (left + j * WIDTH) * out_strides[2]
            store_tile(corner, out_strides, y, a.rows - i * HEIGHT, w.rows - j * WIDTH, LANES)
            gl.amd.hint.sched_barrier()  # interleaving the blocks would spill their masks
