"""Device code from sums to outputs, at the end of a GEMM or of the launch that adds up a split K."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgemm_triton.epilogue import activate

from .operands import ldexp, row_scales


@gluon.jit
def finish(
    total: gl.tensor, m: gl.tensor, n: gl.tensor, M: gl.tensor, N: gl.tensor, a_scale: gl.tuple, w_scale: gl.tuple,
    bias: gl.tuple, A: gl.constexpr, W: gl.constexpr, ACTIVATION: gl.constexpr, OUT: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """The outputs at rows `m` and columns `n`. The scales and the bias each come as an address and a stride."""
    if gl.int32 != OUT:
        total = total.to(gl.float32)
        if A.scaling == "row" or A.scaling == "folded row":
            a_code, a_rest = row_scales(a_scale, m, m < M, A.scale)
            total *= a_rest[:, None]
        if W.scaling == "row" or W.scaling == "folded row":
            w_code, w_rest = row_scales(w_scale, n, n < N, W.scale)
            total *= w_rest[None, :]
        if A.scaling == "row":
            total = ldexp(total, (a_code - 254)[:, None] + w_code[None, :])
        if bias[0] is not None:
            total += gl.load(bias[0] + n * bias[1], n < N, 0).to(gl.float32)[None, :]
        total = activate(total, ACTIVATION).to(OUT)
    return total


@gluon.constexpr_function
def _store_layout(columns: int, element_bits: int, lanes: int, waves: int) -> gl.BlockedLayout:
    """16 bytes to a lane, and whole rows of the tile to a wave."""
    run = 128 // element_bits
    across = min(columns // run, lanes)
    return gl.BlockedLayout([1, run], [lanes // across, across], [waves, 1], [1, 0])


@gluon.jit
def store_tile(
    corner: gl.tensor, strides: gl.tuple, values: gl.tensor, rows: gl.tensor, columns: gl.tensor, LANES: gl.constexpr
) -> None:
    """Store as much of `values` as lies within `rows` by `columns`."""
    LAYOUT: gl.constexpr = _store_layout(values.shape[1], values.dtype.primitive_bitwidth, LANES, gl.num_warps())
    m = gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    n = gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    inside = (m < rows) & (n < columns)
    gl.amd.cdna4.buffer_store(gl.convert_layout(values, LAYOUT), corner, m * strides[1] + n * strides[2], inside)


@gluon.jit(do_not_specialize=["a_scale_strides", "M", "splits"])
def add_splits(
    partials: gl.tensor, a_scale: gl.tensor, a_scale_strides: gl.tuple, A: gl.constexpr,
    w_scale: gl.tensor, w_scale_strides: gl.tuple, W: gl.constexpr,
    out: gl.tensor, out_strides: gl.tuple, bias: gl.tensor, bias_strides: gl.tuple, ACTIVATION: gl.constexpr,
    M: gl.tensor, N: gl.tensor, splits: gl.tensor, LANES: gl.constexpr, WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """One wave finishes `WIDTH` outputs of a row. `partials` is dense: [batch, splits, M, N]."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, WIDTH // LANES], [1, LANES], [1, 1], [1, 0])
    across = gl.cdiv(N, WIDTH)
    line = gl.program_id(0) // across
    matrix = (line // M).to(gl.int64)
    m = (line % M).to(gl.int64) + gl.arange(0, 1, gl.SliceLayout(1, LAYOUT))
    n = (gl.program_id(0) % across).to(gl.int64) * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    inside = (n < N)[None, :]
    first = partials + (matrix * splits * M + m[:, None]) * N + n[None, :]
    total = gl.zeros((1, WIDTH), partials.dtype.element_ty, LAYOUT)
    for group in range(0, splits, 4):
        for i in gl.static_range(4):  # four loads in flight
            total += gl.load(first + (group + i).to(gl.int64) * M * N, inside & (group + i < splits), 0)
    a_scales = (a_scale + matrix * a_scale_strides[0], a_scale_strides[1])
    w_scales = (w_scale + matrix * w_scale_strides[0], w_scale_strides[1])
    if bias is not None:
        bias += matrix * bias_strides[0]
    y = finish(total, m, n, M, N, a_scales, w_scales, (bias, bias_strides[1]), A, W, ACTIVATION, out.dtype.element_ty)
    gl.store(out + matrix * out_strides[0] + m[:, None] * out_strides[1] + n[None, :] * out_strides[2], y, inside)
