"""Device code from accumulators to outputs, at the end of a GEMM or of the reduction of a split K."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgemm_triton.device.epilogue import activate, gated

from .compiler import ldexp
from .operands import E8M0_ONE, Operand, fold_exponent, row_scales, split_exponent


class Output(NamedTuple):
    """`strides` are between matrices, rows and columns, and `bias_strides` between matrices and columns."""

    data: gl.tensor
    strides: gl.tuple
    bias: gl.tensor
    bias_strides: gl.tuple


class Terms(NamedTuple):
    """For rows or columns of the output: both parts of the scale, and the bias, each None if there is none to apply."""

    exponent: gl.tensor
    factor: gl.tensor
    bias: gl.tensor


@gluon.jit
def row_terms(operand: Operand, rows: gl.tensor) -> Terms:
    exponent, factor = None, None
    if operand.TRAITS.scaling == "row":
        exponent, factor = split_exponent(row_scales(operand, rows))
    elif operand.TRAITS.scaling == "folded row":
        factor = fold_exponent(row_scales(operand, rows))[1]
    return Terms(exponent, factor, None)


@gluon.jit
def column_terms(w: Operand, rows: gl.tensor, out: Output, matrix: gl.tensor) -> Terms:
    """For rows of a tile of weights."""
    scales, bias = row_terms(w, rows), None
    if out.bias is not None:
        column = w.top + gl.minimum(rows, w.rows - 1)
        bias = gl.load(out.bias + matrix * out.bias_strides[0] + column * out.bias_strides[1]).to(gl.float32)
    return Terms(scales.exponent, scales.factor, bias)


@gluon.jit
def finish(
    accumulator: gl.tensor, rows: Terms, columns: Terms, ACTIVATION: gl.constexpr, OUT: gl.constexpr
) -> gl.tensor:
    """Scale, add the bias, activate and round."""
    y = accumulator
    if gl.int32 != OUT:
        y = y.to(gl.float32)
        if rows.factor is not None:
            y *= rows.factor[:, None]
        if columns.factor is not None:
            y *= columns.factor[None, :]
        if rows.exponent is not None:
            y = ldexp(y, (rows.exponent - 2 * E8M0_ONE)[:, None] + columns.exponent[None, :])
        if columns.bias is not None:
            y += columns.bias[None, :]
        y = activate(y, ACTIVATION).to(OUT)
    return y


@gluon.jit
def gate_blocks(halves: gl.tuple, GATE: gl.constexpr) -> gl.tensor:
    """From finished blocks: the only one, or the gate's and the up projection's."""
    if GATE is None:
        y = halves[0]
    else:
        if GATE.interleaved:
            gate, up = gl.split(halves[0].reshape(halves[0].shape[0], halves[0].shape[1] // 2, 2))
        else:
            gate, up = halves
        y = gated(gate.to(gl.float32), up.to(gl.float32), GATE).to(gate.dtype)
    return y


@gluon.constexpr_function
def store_layout(columns: int, element_bits: int, lanes: int, waves: int) -> gl.BlockedLayout:
    """16 bytes to a lane, and whole rows of the tile to a wave."""
    run = 128 // element_bits
    across = min(columns // run, lanes)
    return gl.BlockedLayout([1, run], [lanes // across, across], [waves, 1], [1, 0])


@gluon.jit
def store_tile(
    origin: gl.tensor, strides: gl.tuple, values: gl.tensor, rows: gl.tensor, columns: gl.tensor, LANES: gl.constexpr
) -> None:
    """Store as much of `values` as lies within `rows` by `columns`."""
    LAYOUT: gl.constexpr = store_layout(values.shape[1], values.dtype.primitive_bitwidth, LANES, gl.num_warps())
    m = gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    n = gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    inside = (m < rows) & (n < columns)
    gl.amd.cdna4.buffer_store(gl.convert_layout(values, LAYOUT), origin, m * strides[1] + n * strides[2], inside)
