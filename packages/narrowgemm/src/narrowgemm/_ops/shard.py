"""Cutting a quantized matrix, or a layer's experts, into parts without quantizing again."""

from collections.abc import Sequence
from dataclasses import replace
from math import lcm
from typing import overload

import torch

from narrowgemm_formats import Format, ceil_div
from narrowgemm_reference import Gate

from .._tensor.dtypes import as_bytes
from .._tensor.experts import Experts
from .._tensor.qtensor import QTensor, unwrapped
from .arguments import check_gate
from .prepare import prepare

_AXES = {"N": -2, "K": -1}


def check_split(what: str, format: Format, along: str, extent: int, parts: int) -> None:
    if extent % parts:
        raise ValueError(f"{along} is {extent}, which does not split into {parts} equal parts")
    size, group = extent // parts, format.block[_AXES[along]]
    if parts > 1 and group is not None and size % group:
        raise ValueError(
            f"{along} is {extent}, so {parts} parts of {size} would split a scale group of {what}, which is {format} "
            f"with groups of {group}; use a number of parts that leaves each a multiple of {group}"
        )
    if along == "K" and size % format.per_byte:
        raise ValueError(f"K is {extent}, so {parts} parts of {size} would split a byte of {what}, which is {format}")


def _taken(tensor: torch.Tensor, axis: int, spans: Sequence[range], unit: int = 1) -> torch.Tensor:
    """A dense copy of the entries that cover the spans, where each entry stands for `unit` elements."""
    pieces = [as_bytes(tensor).narrow(axis, span.start // unit, ceil_div(len(span), unit)) for span in spans]
    return torch.cat(pieces, axis).contiguous().view(tensor.dtype)


def _cut(q: QTensor, axis: int, spans: Sequence[range]) -> QTensor:
    """Of a plain tensor's rows or columns. Each span starts on a scale group."""
    group = q.format.block[axis]

    def by_group(part: torch.Tensor) -> torch.Tensor:
        return part.clone() if group is None else _taken(part, axis, spans, group)

    cut = {"data": _taken(q.data, axis, spans, q.format.per_byte if axis == -1 else 1), "scale": by_group(q.scale)}
    if q.zero_point is not None:
        cut["zero_point"] = by_group(q.zero_point)
    if q.global_scale is not None:
        by_row = axis == -2 and q.global_scale.ndim > 1 and q.global_scale.shape[-2] > 1
        cut["global_scale"] = _taken(q.global_scale, axis, spans) if by_row else q.global_scale.clone()
    if q.multiplier is not None:
        cut["multiplier"] = _taken(q.multiplier, axis, spans) if axis == -1 else q.multiplier.clone()
    return replace(q, _history=None, **cut)  # type: ignore[arg-type]


def _gate_and_up(gate: Gate, pairs: int, span: range) -> list[range]:
    """The rows of some of a weight's `pairs`."""
    if gate.interleaved:
        return [range(2 * span.start, 2 * span.stop)]
    return [span, range(pairs + span.start, pairs + span.stop)]


def _equal_part(extent: int, rank: int, world_size: int) -> range:
    return range(extent // world_size * rank, extent // world_size * (rank + 1))


def _of_matrix(q: QTensor, along: str, rank: int, world_size: int, gate: Gate | None) -> QTensor:
    if len(q.shape) < 2:
        raise ValueError(f"q has shape {list(q.shape)}; use [..., N, K]")
    if along not in _AXES:
        raise ValueError(f"along is {along!r}; use 'N' or 'K'")
    axis = _AXES[along]
    extent = q.shape[axis]
    check_split("the tensor", q.format, along, extent, world_size)
    spans = [_equal_part(extent, rank, world_size)]
    if along == "K" and q.hadamard is not None and len(spans[0]) % q.hadamard:
        raise ValueError(f"K is {extent}, so {world_size} parts would split a Hadamard block of {q.hadamard}")
    if gate is not None and along == "N" and world_size > 1:
        if extent % (2 * world_size):
            raise ValueError(f"N is {extent}, which does not split into {world_size} equal parts of gate and up rows")
        if not gate.interleaved:
            check_split("the gate rows", q.format, along, extent // 2, world_size)
        spans = _gate_and_up(gate, extent // 2, _equal_part(extent // 2, rank, world_size))
    return _cut(q.plain(), axis, spans)


def _with_scales_by_row(q: QTensor) -> QTensor:
    """The same values, with each block's scale repeated for its rows."""
    rows, columns = q.format.block

    def repeated(part: torch.Tensor) -> torch.Tensor:
        return as_bytes(part).repeat_interleave(rows or 1, -2)[..., : q.shape[-2], :].view(part.dtype)

    zero_point = None if q.zero_point is None else repeated(q.zero_point)
    return replace(q, scale=repeated(q.scale), zero_point=zero_point, format=replace(q.format, block=(1, columns)))


def _along_inner(experts: Experts, rank: int, world_size: int) -> Experts:
    gate_up, down, inner = experts.gate_up, experts.down, experts.down.shape[2]
    packing = experts.activations.per_byte if isinstance(experts.activations, Format) else 1
    unit = lcm(down.format.block[1] or 1, down.format.per_byte, packing, down.hadamard or 1)
    units = ceil_div(inner, unit)
    if units < world_size:
        raise ValueError(
            f"I is {inner}, and {down.format} keeps {unit} columns together, so it has no {world_size} parts; "
            "use fewer, or shard along 'E'"
        )
    span = range(units * rank // world_size * unit, min(units * (rank + 1) // world_size * unit, inner))
    rows, block_rows = _gate_and_up(experts.gate, inner, span), gate_up.format.block[0] or 1
    if any(part.start % block_rows or len(part) % block_rows for part in rows):
        gate_up = _with_scales_by_row(gate_up)
    return replace(
        experts,
        gate_up=_cut(gate_up, -2, rows),
        down=_cut(down, -1, [span]),
        gate_up_bias=None if experts.gate_up_bias is None else _taken(experts.gate_up_bias, -1, rows),
        down_bias=experts.down_bias if rank == 0 else None,
    )


def _of_experts(experts: Experts, along: str, rank: int, world_size: int) -> Experts:
    if along == "I":
        part = _along_inner(experts.plain(), rank, world_size)
    elif along == "E":
        count = experts.down.shape[0]
        if count % world_size:
            raise ValueError(f"E is {count}, which does not split into {world_size} equal parts")
        span = [_equal_part(count, rank, world_size)]
        part = experts.plain().map(lambda tensor: _taken(tensor, 0, span) if tensor.ndim > 1 else tensor.clone())
    else:
        raise ValueError(f"along is {along!r}; use 'I' or 'E' for experts")
    gate_up = prepare(part.gate_up, activations=part.activations, gate=part.gate, grouped=True)
    return replace(part, gate_up=gate_up, down=prepare(part.down, activations=part.activations, grouped=True))


@overload
def shard(q: Experts, along: str, rank: int, world_size: int) -> Experts: ...
@overload
def shard(q: QTensor | torch.Tensor, along: str, rank: int, world_size: int, gate: Gate | None = None) -> QTensor: ...
def shard(
    q: QTensor | torch.Tensor | Experts, along: str, rank: int, world_size: int, gate: Gate | None = None
) -> QTensor | Experts:
    """Part `rank` of `world_size`, as a copy with exactly the same values.

    A matrix `[..., N, K]` is cut along "N" or "K" into equal, plain parts, and a cut inside a scale group is refused.
    With `gate`, each part along N keeps its gate and up rows together.

    Experts are cut along "I" or "E" into prepared parts whose outputs add up to the whole layer's. Along I the parts
    are whole scale groups, as evenly as those go, and only rank 0 keeps `down_bias`.
    """
    if not (isinstance(rank, int) and isinstance(world_size, int) and 0 <= rank < world_size):
        raise ValueError(f"rank is {rank!r} and world_size is {world_size!r}; use integers, 0 <= rank < world_size")
    if gate is not None:
        check_gate(gate)
    if isinstance(q, Experts):
        return _of_experts(q, along, rank, world_size)
    held = unwrapped(q)
    if not isinstance(held, QTensor):
        raise TypeError(f"q is a {type(q).__name__}; use a QTensor, or experts")
    return _of_matrix(held, along, rank, world_size, gate)
