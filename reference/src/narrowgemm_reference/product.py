"""The matrix product of any two operands, in float64."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from .activations import Doubles, activate
from .quantized import Array, Quantized, row_chunks

Operand = Quantized | Array

_PANEL_ELEMENTS = 1 << 22


def _panels(operand: Operand, matrix: int, scaled: bool) -> Iterator[tuple[slice, Doubles]]:
    """One matrix of an operand, widened a few rows at a time."""
    height, k = operand.shape[-2:]
    for rows in row_chunks(height, k, _PANEL_ELEMENTS):
        if isinstance(operand, Quantized):
            first = matrix * height
            yield rows, operand.rows(slice(first + rows.start, first + rows.stop), scaled=scaled)
        else:
            yield rows, operand[tuple(map(int, np.unravel_index(matrix, operand.shape[:-2])))][rows].astype(np.float64)


def contract(a: Operand, w: Operand, multiply: Callable[[Doubles, Doubles], Doubles], scaled: bool = True) -> Doubles:
    """`multiply(rows of a, rows of w)` for every pair of panels, with leading dimensions broadcast."""
    if len(a.shape) < 2 or len(w.shape) < 2 or a.shape[-1] != w.shape[-1]:
        raise ValueError(f"a is {list(a.shape)} and w is {list(w.shape)}; use [..., M, K] and [..., N, K]")
    numbered = (np.arange(math.prod(x.shape[:-2])).reshape(x.shape[:-2]) for x in (a, w))
    a_matrix, w_matrix = np.broadcast_arrays(*numbered)
    result = np.empty((*a_matrix.shape, a.shape[-2], w.shape[-2]))
    with np.errstate(all="ignore"):
        for batch in np.ndindex(a_matrix.shape):
            for rows, a_panel in _panels(a, int(a_matrix[batch]), scaled):
                for columns, w_panel in _panels(w, int(w_matrix[batch]), scaled):
                    result[(*batch, rows, columns)] = multiply(a_panel, w_panel)
    return result


def _at_once(a: Doubles, w: Doubles) -> Doubles:
    return a @ w.T


def _row_by_row(a: Doubles, w: Doubles) -> Doubles:
    """BLAS orders a sum by the row's place in its tile, so each row gets a call of its own."""
    return np.stack([w @ row for row in a])


def gemm(
    a: Operand, w: Operand, *, bias: Array | None = None, activation: str | None = None, batch_invariant: bool = False
) -> Doubles:
    """`activation(a @ w.T + bias)`. `bias` is [N], or [..., N] with one row for each matrix."""
    y = contract(a, w, _row_by_row if batch_invariant else _at_once)
    if bias is not None:
        if bias.shape[-1:] != y.shape[-1:]:
            raise ValueError(f"bias has shape {list(bias.shape)}; use [{y.shape[-1]}]")
        with np.errstate(invalid="ignore"):
            y += bias.astype(np.float64)[..., None, :]
    return activate(y, activation)


def integer_gemm(a: Quantized, w: Quantized) -> NDArray[np.int32]:
    """The raw product of two int8 operands, their scales ignored."""
    if a.format.element != "int8" or w.format.element != "int8":
        raise ValueError(f"a is {a.format} and w is {w.format}; the raw product needs two int8 operands")
    return contract(a, w, _at_once, scaled=False).astype(np.int32)
