"""The GEMM of both architectures: find the tile, run the architecture's main loop on it, and store it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .epilogue import finish, store_tile
from .operands import Operand, intrinsic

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


@gluon.jit(do_not_specialize=["a_scale_strides", "M", "split_k"])
def gemm(
    a_data: gl.tensor, a_strides: gl.tuple, a_scale: gl.tensor, a_scale_strides: gl.tuple, A: gl.constexpr,
    w_data: gl.tensor, w_strides: gl.tuple, w_scale: gl.tensor, w_scale_strides: gl.tuple, W: gl.constexpr,
    out: gl.tensor, out_strides: gl.tuple, bias: gl.tensor, bias_strides: gl.tuple, ACTIVATION: gl.constexpr,
    M: gl.tensor, N: gl.tensor, K: gl.tensor, split_k: gl.tensor,
    MAIN_LOOP: gl.constexpr, TILE: gl.constexpr, LANES: gl.constexpr, PARTIAL: gl.constexpr,
) -> None:  # fmt: skip
    """With `PARTIAL`, `out` takes the unfinished sums of each `split_k` elements of K, as [batch, splits, M, N].

    `MAIN_LOOP` sums K from `start` to `stop`, and returns the tile as a tuple of rows of equal blocks.
    """
    matrix, top, left = _locate(M, N, TILE)
    a = _operand(a_data, a_strides, a_scale, a_scale_strides, matrix, top, M, A)
    w = _operand(w_data, w_strides, w_scale, w_scale_strides, matrix, left, N, W)
    if PARTIAL:
        start = gl.program_id(1) * split_k
        blocks = MAIN_LOOP(a, w, start, gl.minimum(start + split_k, K), TILE)
        out += (matrix * gl.num_programs(1) + gl.program_id(1)) * M * N
    else:
        blocks = MAIN_LOOP(a, w, gl.to_tensor(0), K, TILE)
        out += matrix * out_strides[0]
    if bias is not None:
        bias += matrix * bias_strides[0]

    LAYOUT: gl.constexpr = blocks[0][0].type.layout
    HEIGHT: gl.constexpr = blocks[0][0].shape[0]
    WIDTH: gl.constexpr = blocks[0][0].shape[1]
    for i in gl.static_range(len(blocks)):
        for j in gl.static_range(len(blocks[0])):
            y, row, column = blocks[i][j], top + i * HEIGHT, left + j * WIDTH
            if not PARTIAL:
                m = row + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))
                n = column + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
                a_scales, w_scales = (a.scale, a.scale_row_stride), (w.scale, w.scale_row_stride)
                y = finish(
                    y, m, n, M, N, a_scales, w_scales, (bias, bias_strides[1]), A, W, ACTIVATION, out.dtype.element_ty
                )
            corner = out + row * out_strides[1] + column * out_strides[2]
            store_tile(corner, out_strides, y, a.rows - i * HEIGHT, w.rows - j * WIDTH, LANES)
