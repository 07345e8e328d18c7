"""Torch tensors as the reference's numpy operands, and back."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

import narrowgemm_reference as reference

from .dtypes import as_bytes
from .qtensor import QTensor

NUMPY_TYPES: dict[torch.dtype, type] = {
    torch.bfloat16: ml_dtypes.bfloat16,
    torch.float16: np.float16,
    torch.float32: np.float32,
    torch.int32: np.int32,
}


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """On the CPU this shares memory. One-byte types come as uint8."""
    tensor = as_bytes(tensor.detach()).cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return tensor.numpy()


def copy_into(tensor: torch.Tensor, array: NDArray[Any]) -> None:
    """Store an array whose elements have the same bits as the tensor's."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[array.itemsize]
    tensor.detach().view(bits).copy_(torch.from_numpy(array.view(f"i{array.itemsize}")).reshape(tensor.shape))


def to_reference(value: QTensor | torch.Tensor) -> reference.Quantized | NDArray[Any]:
    if not isinstance(value, QTensor):
        return to_numpy(value)
    q = value.plain()
    parts = {name: to_numpy(part) for name, part in q.parts.items() if name != "multiplier"}
    return reference.Quantized(format=q.format, **parts)
