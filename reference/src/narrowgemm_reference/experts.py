"""A mixture-of-experts layer: routing, the sum over slots, and the whole layer."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from narrowgemm_formats import Format

from .arrays import Array, Values, rounded
from .fusion import prologue
from .gate import Gate
from .product import Operand, gemm
from .quantizer import quantize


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
