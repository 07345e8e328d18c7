"""A mixture-of-experts layer: routing, the sum over slots, the whole layer and its bound."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from narrowgemm_formats import ELEMENTS, SCALE_TYPES, Format

from .arrays import Array, Values, doubles, library, rounded, zeros
from .bounds import FLOAT32_ROUNDING, Estimate, Expected, accumulated, magnitude
from .fusion import prologue, rotated
from .gate import Gate
from .product import Operand, expert_bias, gemm, groups, linear, matrix_of, values_of
from .quantizer import quantize

_DEVIATIONS = 4  # root sums of squares of the terms' bounds; about 7 standard deviations of evenly spread errors


class Routing(NamedTuple):
    """Slots in a stable order by expert. `gather` has each place's token, and `positions` each slot's place or -1."""

    offsets: NDArray[np.int32]
    gather: NDArray[np.int32]
    positions: NDArray[np.int32]


@dataclass(frozen=True)
class Experts:
    """Weights [E, 2I, H] and [E, H, I]. `intermediate` is the format between the two GEMMs, if there is one.

    `intermediate_scale` is its static scale, or its global scale if it has one. `hadamard` rotates it first.
    """

    gate_up: Operand
    down: Operand
    gate: Gate
    _: KW_ONLY
    gate_up_bias: Values | None = None
    down_bias: Values | None = None
    intermediate: Format | None = None
    intermediate_scale: Array | None = None
    hadamard: int | None = None


def local_experts(ids: Array, experts: int, expert_map: Array | None = None) -> NDArray[np.int64]:
    """Each slot's expert, or -1 if it is skipped."""
    ids = ids.astype(np.int64)
    if expert_map is not None:
        ids = np.append(expert_map, -1)[np.where((ids >= 0) & (ids < len(expert_map)), ids, -1)].astype(np.int64)
    return np.where((ids >= 0) & (ids < experts), ids, -1)


def route(ids: Array, experts: int, *, expert_map: Array | None = None, per_row: int | None = None) -> Routing:
    """Slot i takes row `i // per_row`, by default that of `ids` ([T, k]). Places past the last offset take row 0."""
    local = local_experts(ids, experts, expert_map).reshape(-1)
    kept = np.flatnonzero(local >= 0)
    order = kept[np.argsort(local[kept], kind="stable")]
    gather, positions = np.zeros(len(local), np.int32), np.full(len(local), -1, np.int32)
    gather[: len(order)], positions[order] = order // (per_row or ids.shape[-1]), np.arange(len(order))
    return Routing(np.bincount(local[kept], minlength=experts).cumsum().astype(np.int32), gather, positions)


@np.errstate(all="ignore")
def combine(y: Array, positions: Array, weights: Array | None = None) -> NDArray[np.float32]:
    """Each token's rows of `y`, weighted and summed in float32 in slot order. `positions` is [T, k], -1 to skip.

    A product is rounded before it is added, so every back end gives these bits.
    """
    total = np.zeros((len(positions), y.shape[-1]), np.float32)
    for slot, places in enumerate(positions.T):
        kept = places >= 0
        rows = y[places[kept]].astype(np.float32)
        total[kept] += rows if weights is None else rows * weights[kept, slot, None].astype(np.float32)
    return total


def moe(
    a: Operand,
    experts: Experts,
    ids: Array,
    weights: Array | None,
    *,
    out_dtype: DTypeLike,
    expert_map: Array | None = None,
) -> Array:
    """The layer, with every rounding that a back end may make. `a` has a row for each token, or for each slot."""
    per_row = max(1, ids.size // max(1, a.shape[0]))
    offsets, gather, positions = route(ids, experts.down.shape[0], expert_map=expert_map, per_row=per_row)
    gated = gemm(
        a,
        experts.gate_up,
        bias=experts.gate_up_bias,
        gate=experts.gate,
        out_dtype=out_dtype,
        offsets=offsets,
        gather=gather,
    )
    hidden: Operand = rounded(gated, out_dtype)
    if experts.intermediate is not None:
        static, is_global = experts.intermediate_scale, experts.intermediate.global_scale
        hidden = quantize(
            prologue(rounded(gated, out_dtype), hadamard=experts.hadamard).value,
            experts.intermediate,
            scale=None if is_global else static,
            global_scale=static if is_global else None,
        )
    y = rounded(gemm(hidden, experts.down, bias=experts.down_bias, offsets=offsets), out_dtype)
    return rounded(combine(y, positions.reshape(ids.shape), weights), out_dtype)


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
    """The layer with nothing rounded after `a`, and each element's bound. `ids` and `expert_map` are numpy's.

    With `worst_case` every error may have the same sign. That holds for any data, but for sums that cancel it is wider
    than the result. By default, errors that neither share a sign nor follow the values' add as independent ones do.
    """
    values, (tokens, top_k) = values_of(a), ids.shape
    routing = route(ids, experts.down.shape[0], expert_map=expert_map, per_row=1)
    xp, local = library(values), local_experts(ids, experts.down.shape[0], expert_map)
    total, worst, steady, variance = (zeros((tokens, experts.down.shape[1]), values) for _ in range(4))
    for expert, places in groups(routing.offsets, ids.size):
        slots = routing.gather[places].astype(np.int64)
        token, rank = np.divmod(slots, top_k)
        rows, down = values[token if len(values) == tokens else slots], matrix_of(experts.down, expert)
        gate_up, bias = matrix_of(experts.gate_up, expert), expert_bias(experts.gate_up_bias, expert)
        hidden = _product(rows, gate_up, bias, accumulator, worst_case).stored(out_dtype)
        hidden = hidden.gated(experts.gate).stored(out_dtype)
        if experts.hadamard is not None:
            hidden = _rotated(hidden, experts.hadamard, worst_case).stored(out_dtype)
        if experts.intermediate is not None:
            hidden = _quantized(hidden, experts.intermediate, experts.intermediate_scale)
        y = _product(hidden.value, down, expert_bias(experts.down_bias, expert), accumulator, worst_case)
        carried = magnitude(hidden.error, down)
        carried = xp.where(xp.isinf(hidden.error).any(-1)[:, None], np.inf, carried)
        error = Estimate(y.value, y.error + accumulated(carried, carried, accumulator, False).error + carried)
        error = error.stored(out_dtype).error + (top_k + 1) * FLOAT32_ROUNDING * (abs(y.value) + carried)
        coherent = xp.maximum(abs(linear(hidden.error * xp.sign(hidden.value), down)), abs(linear(hidden.error, down)))
        squares = linear(hidden.error**2, down**2)
        # What a random sum of these errors would reach anyway is counted in `variance`.
        coherent = (coherent - _DEVIATIONS * squares**0.5).clip(min=0)
        repeats = int((local[token] == expert).sum(-1).max())
        for slot in np.unique(rank).tolist():
            mine, at = np.flatnonzero(rank == slot), token[rank == slot]
            weight = 1.0 if weights is None else doubles(weights[at, slot])[:, None]
            total[at] += weight * y.value[mine]
            worst[at] += xp.where(xp.isinf(error[mine]), np.inf, abs(weight) * error[mine])
            steady[at] += abs(weight) * (error - carried + 2 * coherent)[mine]
            variance[at] += repeats * weight**2 * squares[mine]
    bound = (
        worst
        if worst_case
        else xp.where(xp.isinf(worst), worst, xp.minimum(worst, steady + _DEVIATIONS * variance**0.5))
    )
    return Estimate(total, bound).output(out_dtype)
