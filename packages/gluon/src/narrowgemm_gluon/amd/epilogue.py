"""Device code from sums to outputs, at the end of a GEMM or of the launch that adds up a split K."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgemm_triton.device.epilogue import activate

from .operands import ldexp, load_lines, row_scales


@gluon.jit
def line_terms(scales: gl.tuple, bias: gl.tuple, lines: gl.tensor, count: gl.tensor, SIDE: gl.constexpr) -> gl.tuple:
    """For rows or columns of the output: both parts of the scale, and the bias, each None if there is none to apply.

    `scales` and `bias` are each an address and a stride.
    """
    code, rest, shift = None, None, None
    if SIDE.scaling == "row" or SIDE.scaling == "folded row":
        exponent, rest = row_scales(scales, lines, count, SIDE.scale)
        if SIDE.scaling == "row":
            code = exponent
    if bias[0] is not None:
        shift = load_lines(bias, lines, count).to(gl.float32)
    return code, rest, shift


@gluon.jit
def finish(
    total: gl.tensor, rows: gl.tuple, columns: gl.tuple, ACTIVATION: gl.constexpr, OUT: gl.constexpr
) -> gl.tensor:
    """The outputs from their sums and the `line_terms` of both sides."""
    if gl.int32 != OUT:
        total = total.to(gl.float32)
        if rows[1] is not None:
            total *= rows[1][:, None]
        if columns[1] is not None:
            total *= columns[1][None, :]
        if rows[0] is not None:
            total = ldexp(total, (rows[0] - 254)[:, None] + columns[0][None, :])
        if columns[2] is not None:
            total += columns[2][None, :]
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


@gluon.jit(do_not_specialize=["a_scale_matrix", "a_scale_row", "M", "splits"])
def add_splits(
    partials: gl.tensor, a_scale: gl.tensor, a_scale_matrix: gl.tensor, a_scale_row: gl.tensor, A: gl.constexpr,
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
    if bias is not None:
        bias += matrix * bias_strides[0]
    rows = line_terms((a_scale + matrix * a_scale_matrix, a_scale_row), (None, 0), m, M, A)
    columns = line_terms((w_scale + matrix * w_scale_strides[0], w_scale_strides[1]), (bias, bias_strides[1]), n, N, W)
    y = finish(total, rows, columns, ACTIVATION, out.dtype.element_ty)
    gl.store(out + matrix * out_strides[0] + m[:, None] * out_strides[1] + n[None, :] * out_strides[2], y, inside)
