"""The matrix product of any two operands, in float64: dense, grouped or masked."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .activations import activate
from .arrays import Array, Values, doubles, library, rounded, zeros
from .gate import Gate
from .quantized import Quantized, dequantize, row_chunks

Operand = Quantized | Values
Multiply = Callable[[Values, Values], Values]

_PANEL_ELEMENTS = 1 << 22


def values_of(operand: Operand) -> Values:
    return dequantize(operand, np.float64) if isinstance(operand, Quantized) else doubles(operand)


def matrix_of(operand: Operand, index: int) -> Values:
    """The values of one matrix of [E, N, K]. The others are not read."""
    if isinstance(operand, Quantized):
        return operand.rows(slice(index * operand.shape[1], (index + 1) * operand.shape[1]))
    return doubles(operand[index])


def _panels(operand: Operand, matrix: int) -> Iterator[tuple[slice, Array]]:
    """One matrix of an operand, upcast a few rows at a time."""
    height, k = operand.shape[-2:]
    for rows in row_chunks(height, k, _PANEL_ELEMENTS):
        if isinstance(operand, Quantized):
            first = matrix * height
            yield rows, operand.rows(slice(first + rows.start, first + rows.stop))
        else:
            yield rows, operand[tuple(map(int, np.unravel_index(matrix, operand.shape[:-2])))][rows].astype(np.float64)


def contract(a: Operand, w: Operand, multiply: Multiply) -> Values:
    """`multiply(rows of a, rows of w)` for every pair of panels, with leading dimensions broadcast."""
    if len(a.shape) < 2 or len(w.shape) < 2 or a.shape[-1] != w.shape[-1]:
        raise ValueError(f"a is {list(a.shape)} and w is {list(w.shape)}; use [..., M, K] and [..., N, K]")
    if not isinstance(a, Quantized) and library(a) is not np:
        return multiply(doubles(a), doubles(w))
    numbered = (np.arange(math.prod(x.shape[:-2])).reshape(x.shape[:-2]) for x in (a, w))
    a_matrix, w_matrix = np.broadcast_arrays(*numbered)
    result = np.empty((*a_matrix.shape, a.shape[-2], w.shape[-2]))
    with np.errstate(all="ignore"):
        for batch in np.ndindex(a_matrix.shape):
            for rows, a_panel in _panels(a, int(a_matrix[batch])):
                for columns, w_panel in _panels(w, int(w_matrix[batch])):
                    result[(*batch, rows, columns)] = multiply(a_panel, w_panel)
    return result


def groups(offsets: Values, rows: int) -> Iterator[tuple[int, slice]]:
    """Each matrix that meets a row, and its rows. An offset is first raised to the one before and cut to `rows`."""
    start = 0
    for matrix, offset in enumerate(offsets.tolist()):
        end = min(max(offset, start), rows)
        if end > start:
            yield matrix, slice(start, end)
        start = end


def expert_bias(bias: Values | None, expert: int) -> Values | None:
    """`bias` is [E, N], or [N] or [1, N] for all."""
    return bias if bias is None or bias.ndim == 1 else bias[expert % len(bias)]


def masked_rows(counts: Values, rows: int) -> Values:
    """[E, rows, 1]: which rows lie past their matrix's count."""
    numbers = (zeros((rows,), counts) + 1).cumsum(0)
    return (numbers > counts[:, None])[..., None]


def _at_once(a: Values, w: Values) -> Values:
    return a @ w.swapaxes(-1, -2)


def _row_by_row(a: Array, w: Array) -> Array:
    """BLAS orders a sum by the row's place in its tile, so each row gets a call of its own."""
    return np.stack([w @ row for row in a])


def linear(a: Operand, w: Operand, bias: Values | None = None, *, batch_invariant: bool = False) -> Values:
    y = contract(a, w, _row_by_row if batch_invariant else _at_once)
    if bias is not None:
        if bias.shape[-1:] != y.shape[-1:]:
            raise ValueError(f"bias has shape {list(bias.shape)}; use [{y.shape[-1]}]")
        with np.errstate(invalid="ignore"):
            y += doubles(bias)[..., None, :]
    return y


def output_columns(w: Operand, activation: str | None, gate: Gate | None) -> int:
    if gate is not None and activation is not None:
        raise ValueError(f"activation is {activation!r}, but the gate has its own; leave it out")
    return int(w.shape[-2] // 2 if gate else w.shape[-2])


def gemm(
    a: Operand,
    w: Operand,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    gate: Gate | None = None,
    out_dtype: DTypeLike = np.float64,
    offsets: Array | None = None,
    gather: Array | None = None,
    counts: Array | None = None,
    batch_invariant: bool = False,
) -> NDArray[np.float64]:
    """`a @ w.T + bias`, through an activation or a gate. `bias` is [N], or [..., N] with one row for each matrix.

    A gate rounds `g` and `u` to `out_dtype`; the result itself is not rounded. With `offsets`, `a` is [M, K], `w` is
    [E, N, K], and rows up to `offsets[e]` meet matrix e; row i is then row `gather[i]` of `a`, if that is given. With
    `counts`, matrix e of `a` has `counts[e]` rows. Rows that meet no matrix are zero.
    """
    columns = output_columns(w, activation, gate)

    def product(a: Operand, w: Operand, bias: Array | None) -> Values:
        y = linear(a, w, bias, batch_invariant=batch_invariant)
        return gate(rounded(y, out_dtype)) if gate else activate(y, activation)

    if offsets is None:
        y = product(a, w, bias)
        return np.asarray(y if counts is None else np.where(masked_rows(counts, y.shape[-2]), 0, y))
    values = values_of(a).reshape(a.shape[-2:])
    y = np.zeros((len(values if gather is None else gather), columns))
    for expert, rows in groups(offsets, len(y)):
        taken = values[rows if gather is None else gather[rows]]
        y[rows] = product(taken, matrix_of(w, expert), expert_bias(bias, expert))
    return y.reshape(*a.shape[:-2], *y.shape)


def _int8_elements(name: str, operand: Operand) -> Array:
    if not isinstance(operand, Quantized) or operand.format.element != "int8":
        kind = operand.format if isinstance(operand, Quantized) else "not quantized"
        raise ValueError(f"{name} is {kind}; the raw product needs two int8 operands")
    return operand.data.view(np.int8)


def integer_gemm(
    a: Operand, w: Operand, *, offsets: Array | None = None, gather: Array | None = None, counts: Array | None = None
) -> NDArray[np.int32]:
    """The raw product of two int8 operands, their scales ignored. Rows meet matrices as in `gemm`."""
    y = gemm(_int8_elements("a", a), _int8_elements("w", w), offsets=offsets, gather=gather, counts=counts)
    return y.astype(np.int32)
