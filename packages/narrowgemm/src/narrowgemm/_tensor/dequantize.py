"""Dequantizing in torch's own operations, which serve every device and never leave it."""

import torch

from .qtensor import QTensor


def _e2m1(codes: torch.Tensor) -> torch.Tensor:
    """The three magnitude bits, placed in an e4m3, stand for the same value times 2^-6."""
    return (((codes & 8) << 4) | ((codes & 7) << 2)).view(torch.float8_e4m3fn).float() * 64


def _int4(codes: torch.Tensor) -> torch.Tensor:
    return (codes ^ 8).float() - 8


def _spread(per_group: torch.Tensor, q: QTensor) -> torch.Tensor:
    """One value for each scale, in a shape that broadcasts against the elements."""
    block_rows, block_columns = q.format.block
    if block_rows is not None and block_rows > 1 and per_group.ndim > 1:
        per_group = per_group.repeat_interleave(block_rows, dim=-2)[..., : q.shape[-2], :]
    if block_columns is not None:
        per_group = per_group.repeat_interleave(block_columns, dim=-1)[..., : q.shape[-1]]
    return per_group


def element_values(q: QTensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Of a plain QTensor, before any zero point or scale."""
    if q.format.per_byte == 1:
        return q.data.to(dtype)
    codes = torch.stack([q.data & 0xF, q.data >> 4], dim=-1).flatten(-2)
    return (_e2m1(codes) if q.format.element == "e2m1" else _int4(codes)).to(dtype)


def scale_values(q: QTensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """What a plain QTensor's elements are multiplied by, in a shape that broadcasts against them."""
    scale = (q.scale.view(torch.float8_e8m0fnu) if q.format.scale == "e8m0" else q.scale).float().to(dtype)
    return _spread(scale if q.global_scale is None else scale * q.global_scale, q)


def decode(q: QTensor, dtype: torch.dtype) -> torch.Tensor:
    """The product of element and scale is taken in float32, or in float64 if that is asked for."""
    q, wide = q.plain(), torch.promote_types(dtype, torch.float32)
    values = element_values(q, wide)
    if q.zero_point is not None:
        values = values - _spread(q.zero_point, q)
    return (values * scale_values(q, wide)).to(dtype).contiguous()
