"""Weights with a scale for every row, which can be fused and sharded at any row without changing a value."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from narrowgemm import Format, QTensor
from narrowgemm._tensor.dtypes import STORAGE, as_bytes


def by_row_format(format: Format) -> Format:
    return replace(format, block=(1, format.block[1]))


def served_format(format: Format, widths: Sequence[int], whole: bool) -> Format:
    """The format of a weight made of parts of `widths` rows, each quantized alone. `whole` is false for a shard.

    It keeps scale blocks of many rows only if every part starts on one.
    """
    rows = format.block[0]
    aligned = rows is not None and not any(width % rows for width in widths[: len(widths) - whole])
    return format if aligned else by_row_format(format)


def by_row(q: QTensor) -> QTensor:
    """The same values, with every scale, zero point and global scale repeated for its rows."""
    *matrices, count, _ = q.shape

    def repeated(part: torch.Tensor, rows: int | None) -> torch.Tensor:
        entries = as_bytes(torch.atleast_2d(part))
        entries = entries if rows is None else entries.repeat_interleave(rows, -2)[..., :count, :]
        return entries.expand(*matrices, count, -1).contiguous().view(part.dtype)

    return replace(
        q,
        format=by_row_format(q.format),
        scale=repeated(q.scale, q.format.block[0]),
        zero_point=None if q.zero_point is None else repeated(q.zero_point, q.format.block[0]),
        global_scale=None if q.global_scale is None else repeated(q.global_scale, None),
    )


def in_blocks(q: QTensor, format: Format) -> QTensor:
    """Undoes `by_row`, for a `served_format`."""
    if q.format == format:
        return q
    kept = (..., slice(None, None, format.block[0]), slice(None))
    zero_point = None if q.zero_point is None else q.zero_point[kept].contiguous()
    return replace(q, format=format, scale=q.scale[kept].contiguous(), zero_point=zero_point)


def fused(parts: Sequence[QTensor]) -> QTensor:
    """Their rows in order, by row."""
    tensors = [by_row(part).parts for part in parts]
    joined = {
        name: torch.cat([as_bytes(each[name]) for each in tensors], -2).view(first.dtype)
        for name, first in tensors[0].items()
    }
    return QTensor.from_parts(format=by_row_format(parts[0].format), **joined)  # type: ignore[arg-type]


def _fields(format: Format, k: int) -> dict[str, tuple[int, torch.dtype]]:
    """How many entries each part has in one row, and their type."""
    groups = by_row_format(format).scale_shape((1, k))[-1]
    fields = {"data": (k // format.per_byte, STORAGE[format.element]), "scale": (groups, STORAGE[format.scale])}
    fields |= {"zero_point": (groups, torch.int8)} if format.zero_point else {}
    return fields | ({"global_scale": (1, torch.float32)} if format.global_scale else {})


def record_size(format: Format, k: int) -> int:
    return sum(count * dtype.itemsize for count, dtype in _fields(format, k).values())


def as_records(q: QTensor) -> torch.Tensor:
    """Bytes of `[..., N, record_size]`: each row's elements and then its scales, so that they move together."""
    parts = by_row(q).parts
    return torch.cat([parts[name].contiguous().view(torch.uint8) for name in _fields(q.format, q.shape[-1])], -1)


def from_records(records: torch.Tensor, format: Format, k: int) -> QTensor:
    """Undoes `as_records`, for a `served_format`."""
    fields = _fields(format, k)
    columns = records.split([count * dtype.itemsize for count, dtype in fields.values()], -1)
    parts = {
        name: part.clone(memory_format=torch.contiguous_format).view(dtype)
        for (name, (_, dtype)), part in zip(fields.items(), columns, strict=True)
    }
    return in_blocks(QTensor.from_parts(format=by_row_format(format), **parts), format)
