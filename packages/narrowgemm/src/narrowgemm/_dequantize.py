"""Dequantizing in torch's own operations, which serve every device and never leave it."""

import torch

from ._qtensor import QTensor


def _e2m1(codes: torch.Tensor) -> torch.Tensor:
    """The three magnitude bits, placed in an e4m3, stand for the same value times 2^-6."""
    return (((codes & 8) << 4) | ((codes & 7) << 2)).view(torch.float8_e4m3fn).float() * 64


def _int4(codes: torch.Tensor) -> torch.Tensor:
    return (codes ^ 8).float() - 8


def decode(q: QTensor, dtype: torch.dtype) -> torch.Tensor:
    """The product of element and scale is taken in float32, or in float64 if that is asked for."""
    q, wide = q.plain(), torch.promote_types(dtype, torch.float32)
    values = q.data
    if q.format.per_byte == 2:
        codes = torch.stack([values & 0xF, values >> 4], dim=-1).flatten(-2)
        values = _e2m1(codes) if q.format.element == "e2m1" else _int4(codes)
    scale = (q.scale.view(torch.float8_e8m0fnu) if q.format.scale == "e8m0" else q.scale).float().to(wide)
    block_rows, block_columns = q.format.block
    if block_rows is not None and block_rows > 1 and scale.ndim > 1:
        scale = scale.repeat_interleave(block_rows, dim=-2)[..., : q.shape[-2], :]
    if block_columns is not None:
        scale = scale.repeat_interleave(block_columns, dim=-1)[..., : q.shape[-1]]
    return (values.to(wide) * scale).to(dtype).contiguous()
