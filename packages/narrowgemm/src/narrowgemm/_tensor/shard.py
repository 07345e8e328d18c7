"""Cutting a quantized matrix into equal parts without quantizing it again."""

import torch

from narrowgemm_formats import Format

from .qtensor import QTensor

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


def _part(tensor: torch.Tensor, axis: int, index: int, parts: int) -> torch.Tensor:
    size = tensor.shape[axis] // parts
    return tensor.narrow(axis, index * size, size).clone(memory_format=torch.contiguous_format)


def shard(q: QTensor, along: str, rank: int, world_size: int) -> QTensor:
    """Part `rank` of `world_size` equal parts of `[..., N, K]`, cut along "N" or "K".

    It is a plain copy with exactly the same values. A cut inside a scale group is refused.
    """
    if not isinstance(q, QTensor):
        raise TypeError(f"q is a {type(q).__name__}; use a QTensor")
    if len(q.shape) < 2:
        raise ValueError(f"q has shape {list(q.shape)}; use [..., N, K]")
    if along not in _AXES:
        raise ValueError(f"along is {along!r}; use 'N' or 'K'")
    if not (isinstance(rank, int) and isinstance(world_size, int) and 0 <= rank < world_size):
        raise ValueError(f"rank is {rank!r} and world_size is {world_size!r}; use integers, 0 <= rank < world_size")
    axis, plain = _AXES[along], q.plain()
    check_split("the tensor", q.format, along, q.shape[axis], world_size)
    scale = plain.scale.clone() if q.format.block[axis] is None else _part(plain.scale, axis, rank, world_size)
    return QTensor(_part(plain.data, axis, rank, world_size), scale, q.format)
