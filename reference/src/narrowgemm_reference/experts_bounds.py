"""How far each element of a mixture-of-experts layer may lie from its exact value.

In the worst case every error has the same sign. That holds for any data, but for sums that cancel it is wider than the
result. So by default errors add as independent ones do, but for the part that shares a sign or follows the values'.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from narrowgemm_formats import ELEMENTS, SCALE_TYPES, Format

from .arrays import Array, Values, doubles, library, zeros
from .bounds import ACCUMULATORS, FLOAT32_ROUNDING, Estimate, Expected, accumulated, magnitude
from .experts import Experts, local_experts, route
from .fusion import rotated
from .product import Operand, expert_bias, groups, linear, matrix_of, values_of

_DEVIATIONS = 4  # root sums of squares of the terms' bounds; about 7 standard deviations of evenly spread errors


class _Output(NamedTuple):
    """An expert's exact rows. Their errors are at most `worst`, and as a rule `steady` plus some roots of `squares`."""

    value: Values
    worst: Values
    steady: Values
    squares: Values


def _group_maxima(sizes: Values, columns: int | None) -> Values:
    """For each element of [rows, K], the greatest of its group."""
    xp, (rows, k) = library(sizes), sizes.shape
    width = columns or k
    padded = zeros((rows, -(-k // width), width), sizes)
    padded.reshape(rows, -1)[:, :k] = sizes
    padded[...] = xp.amax(padded, -1)[..., None]
    return padded.reshape(rows, -1)[:, :k]


def _quantized(y: Estimate, format: Format, static: Array | None) -> Estimate:
    """Half a step of the elements under the greatest scale that may be chosen, and what may saturate."""
    xp, element, size = library(y.value), ELEMENTS[format.element], abs(y.value) + y.error
    given = 1.0 if static is None else abs(float(static.reshape(-1)[0]))
    if static is not None and not format.global_scale:
        scale, reach = given, given * element.largest
    else:
        exact = (_group_maxima(size, format.block[1]) / element.largest).clip(min=2.0**-126)
        if format.scale == "e8m0":
            scale, reach = 2.0 ** xp.ceil(xp.log2(exact)), np.inf
        else:
            info = ml_dtypes.finfo(SCALE_TYPES[format.scale])
            scale = exact * (1 + float(info.eps)) + given * float(info.smallest_subnormal)
            reach = given * float(info.max) * element.largest
    if element.is_integer:
        step = scale
    else:
        info = ml_dtypes.finfo(element.dtype)
        binade = 2.0 ** xp.floor(xp.log2(size)) if format.scale == "e8m0" else size
        step = xp.maximum(float(info.eps) * binade, 0 * size + scale * float(info.smallest_subnormal))
    error = y.error + step / 2 + 4 * FLOAT32_ROUNDING * size + (size - reach).clip(min=0)
    return Estimate(y.value, xp.where(xp.isinf(size), np.inf, error))


def _rotated(y: Estimate, size: int, worst_case: bool) -> Estimate:
    """Under signs that differ from row to row of the matrix, a rotation keeps the size of a block's errors."""
    value, error = rotated(y, size)
    if worst_case:
        return Estimate(value, error)
    xp, blocks = library(value), y.error.reshape(-1, size)
    typical = xp.zeros_like(blocks) + (blocks**2).mean(-1)[:, None] ** 0.5
    return Estimate(value, typical.reshape(value.shape))


def _product(a: Values, w: Values, bias: Values | None, accumulator: str, worst_case: bool) -> Estimate:
    size = magnitude(a, w)
    if not worst_case:
        size = library(a).minimum(size, abs(linear(a, w)) + _DEVIATIONS * linear(a**2, w**2) ** 0.5)
    return accumulated(linear(a, w, bias), size, accumulator, bias is not None)


def _expert(
    rows: Values, experts: Experts, expert: int, dtype: DTypeLike, accumulator: str, worst_case: bool
) -> _Output:
    xp, gate_up, down = library(rows), matrix_of(experts.gate_up, expert), matrix_of(experts.down, expert)
    hidden = _product(rows, gate_up, expert_bias(experts.gate_up_bias, expert), accumulator, worst_case)
    hidden = hidden.stored(dtype).gated(experts.gate).stored(dtype)
    if experts.hadamard is not None:
        hidden = _rotated(hidden, experts.hadamard, worst_case).stored(dtype)
    if experts.intermediate is not None:
        hidden = _quantized(hidden, experts.intermediate, experts.intermediate_scale)
    y = _product(hidden.value, down, expert_bias(experts.down_bias, expert), accumulator, worst_case)
    carried = xp.where(xp.isinf(hidden.error).any(-1)[:, None], np.inf, magnitude(hidden.error, down))
    worst = Estimate(y.value, y.error + (1 + ACCUMULATORS[accumulator]) * carried).stored(dtype).error
    squares = linear(hidden.error**2, down**2)
    coherent = xp.maximum(abs(linear(hidden.error * xp.sign(hidden.value), down)), abs(linear(hidden.error, down)))
    # A random sum reaches some of that too, which `squares` already counts.
    coherent = 2 * (coherent - _DEVIATIONS * squares**0.5).clip(min=0)
    return _Output(y.value, worst, worst - carried + coherent, squares)


@np.errstate(all="ignore")
def expect_moe(
    a: Operand,
    experts: Experts,
    ids: Array,
    weights: Values | None,
    *,
    out_dtype: DTypeLike,
    accumulator: str = "float32",
    expert_map: Array | None = None,
    worst_case: bool = False,
) -> Expected:
    """The layer with nothing rounded after `a`, and each element's bound. `ids` and `expert_map` are numpy's."""
    values, (tokens, top_k), (count, columns, _) = values_of(a), ids.shape, experts.down.shape
    routing, local = route(ids, count, expert_map=expert_map, per_row=1), local_experts(ids, count, expert_map)
    xp, (value, size, worst, steady, squares) = library(values), (zeros((tokens, columns), values) for _ in range(5))
    for expert, places in groups(routing.offsets, ids.size):
        slots = routing.gather[places].astype(np.int64)
        token, rank = np.divmod(slots, top_k)
        rows = values[token if len(values) == tokens else slots]
        y = _expert(rows, experts, expert, out_dtype, accumulator, worst_case)
        repeats = int((local[token] == expert).sum(-1).max())  # a repeated id repeats its errors
        for slot in np.unique(rank).tolist():
            mine, at = np.flatnonzero(rank == slot), token[rank == slot]
            weight = 1.0 if weights is None else doubles(weights[at, slot])[:, None]
            value[at] += weight * y.value[mine]
            size[at] += abs(weight * y.value[mine])
            worst[at] += xp.where(xp.isinf(y.worst[mine]), np.inf, abs(weight) * y.worst[mine])
            steady[at] += abs(weight) * y.steady[mine]
            squares[at] += repeats * weight**2 * y.squares[mine]
    error = worst if worst_case else xp.minimum(worst, steady + _DEVIATIONS * squares**0.5)
    summing = (top_k + 1) * FLOAT32_ROUNDING * (size + worst)
    return Estimate(value, xp.where(xp.isinf(worst), worst, error + summing)).output(out_dtype)
