"""Making one quantized weight from the rows of others, exactly: stacking experts, or fusing and splitting layers."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from narrowgemm_formats import Format, ceil_div

from .._tensor.dtypes import as_bytes
from .._tensor.qtensor import QTensor
from .weights import Weight


def _take(parts: Sequence[torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
    joined = torch.cat([as_bytes(part) for part in parts])
    in_order = torch.equal(rows.flatten(), torch.arange(len(joined), device="cpu"))  # which saves a copy of the stack
    return (joined.unflatten(0, rows.shape) if in_order else joined[rows]).view(parts[0].dtype)


def _for_each_row(q: QTensor, per_block: torch.Tensor) -> torch.Tensor:
    """`[..., N, groups]`, from a tensor in the shape of the scales."""
    height, n = q.format.block[0], q.shape[-2]
    if height is None:
        return per_block.expand(*q.shape[:-1], 1)
    return (
        per_block
        if height == 1
        else as_bytes(per_block).repeat_interleave(height, -2)[..., :n, :].view(per_block.dtype)
    )


def in_format(q: QTensor, format: Format) -> QTensor:
    """The same values in `format`, which may only add zero points, or give each row scales of its own."""
    scale, zero_point = q.scale, q.zero_point
    if format.zero_point and zero_point is None:
        zero_point = torch.zeros_like(scale, dtype=torch.int8)
    if format.block != q.format.block:
        scale = _for_each_row(q, scale).contiguous()
        zero_point = None if zero_point is None else _for_each_row(q, zero_point).contiguous()
    return replace(q, format=format, scale=scale, zero_point=zero_point)


def _by_rows(format: Format) -> Format:
    return replace(format, block=(1, format.block[1]))


def _described(weight: Weight) -> str:
    q, activations = weight.values, weight.scheme and weight.scheme.activations
    static = " with a static scale" * (weight.input_scale is not None)
    return f"{activations or 'floats'}{static} x {q.format}{f', rotated by {q.hadamard}' * bool(q.hadamard)}"


def common_format(weights: Sequence[Weight]) -> Format:
    """One that holds each of `weights` exactly. Raises if they are not quantized alike."""

    def kind(weight: Weight) -> object:
        format = replace(_by_rows(weight.values.format), zero_point=False)
        scheme = weight.scheme and replace(weight.scheme, weights=format, weight_rounding=None)
        return format, scheme, weight.values.hadamard, weight.input_scale is None

    first = kind(weights[0])
    if other := next((weight for weight in weights if kind(weight) != first), None):
        raise ValueError(
            f"its matrices must be quantized alike, but are {_described(weights[0])} and {_described(other)}"
        )
    formats = [weight.values.format for weight in weights]
    format = replace(formats[0], zero_point=any(format.zero_point for format in formats))
    return format if len({format.block for format in formats}) == 1 else _by_rows(format)


def _keeps_blocks(qs: Sequence[QTensor], rows: torch.Tensor, height: int) -> bool:
    """Whether every `height` rows of the result come from one block of scales."""
    blocks, first = [], 0
    for q in qs:
        blocks.append(first + torch.arange(q.shape[0], device="cpu") // (q.format.block[0] or q.shape[0]))
        first += ceil_div(q.shape[0], q.format.block[0] or q.shape[0])
    taken = torch.cat(blocks)[rows]
    return torch.equal(taken, taken[..., ::height].repeat_interleave(height, -1)[..., : rows.shape[-1]])


def gather_rows(weights: Sequence[Weight], rows: torch.Tensor) -> Weight:
    """`rows`, of shape `[N]` or `[E, N]`, counts through the rows of the matrices `weights`.

    Where the rows of one block of scales are parted, or those of several are mixed, each row keeps its own scales.
    The activations take the largest of the static scales, which clips none of them.
    """
    format, first = common_format(weights), weights[0]
    qs = [weight.values for weight in weights]
    if any(q.shape[1:] != qs[0].shape[1:] or q.multiplier is not None for q in qs):
        raise ValueError("its matrices differ in K or are smoothed, so they cannot be joined")
    height = format.block[0] or rows.shape[-1]
    if height > 1 and not _keeps_blocks(qs, rows, height):
        format, height = _by_rows(format), 1
    qs = [in_format(q, _by_rows(format)) for q in qs]
    parts = {"data": _take([q.data for q in qs], rows)}
    for name in ("scale", "zero_point")[: 1 + format.zero_point]:
        parts[name] = _take([q.parts[name] for q in qs], rows[..., ::height])
    if format.global_scale:
        scales = _take([q.parts["global_scale"].expand(q.shape[0], 1) for q in qs], rows)
        parts["global_scale"] = scales[..., :1, :].clone() if (scales == scales[..., :1, :]).all() else scales
    q = QTensor.from_parts(format=format, hadamard=qs[0].hadamard, **parts)  # type: ignore[arg-type]
    static = [weight.input_scale for weight in weights if weight.input_scale is not None]
    return Weight(
        q, first.scheme and replace(first.scheme, weights=format), torch.stack(static).amax(0) if static else None
    )
