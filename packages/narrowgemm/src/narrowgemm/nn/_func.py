"""The layers under `torch.func`, whose tensors have no address until an `autograd.Function` unwraps them."""

from typing import Any

import torch
from torch.compiler import is_compiling

from .._dispatch.torch_internals import func_is_active, in_forward_ad, is_func_wrapper


def in_transform() -> bool:
    """Whether a tensor may have a tangent, or be wrapped by `vmap`, `grad` or their like."""
    return in_forward_ad() or (not is_compiling() and func_is_active())


def is_wrapped(tensor: torch.Tensor) -> bool:
    return in_transform() and is_func_wrapper(tensor)


class LayerFunction(torch.autograd.Function):
    @classmethod
    def vmap(cls, info: Any, in_dims: Any, *inputs: Any) -> tuple[torch.Tensor, int]:
        """One call for each sample, since a dynamic scale must not span several."""

        def sample(index: int) -> list[Any]:
            return [x.select(axis, index) if type(axis) is int else x for x, axis in zip(inputs, in_dims, strict=True)]

        return torch.stack([cls.apply(*sample(index)) for index in range(info.batch_size)]), 0  # type: ignore[no-untyped-call]
