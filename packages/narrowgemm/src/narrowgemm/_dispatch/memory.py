"""Allocating a call's results and scratch with the least host time."""

import torch

# Inductor's allocator. It skips the dispatcher, which costs as much as the allocation.
_on_current_card = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def empty(like: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """On the device of `like`, which is a real tensor. `strides` are the dense ones."""
    if like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
        tensor: torch.Tensor = _on_current_card(shape, strides, dtype)
        return tensor
    return like.new_empty(size=shape, dtype=dtype)
