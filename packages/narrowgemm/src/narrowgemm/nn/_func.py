"""The layers under `torch.func`, whose tensors have no address until an `autograd.Function` unwraps them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils import _pytree as pytree

from .._dispatch.torch_internals import in_forward_ad

_func_is_active: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", lambda: False)


def in_transform() -> bool:
    """Whether a tensor may have a tangent, or be wrapped by `vmap`, `grad` or their like."""
    return in_forward_ad() or (not is_compiling() and _func_is_active())


def is_wrapped(tensor: torch.Tensor) -> bool:
    return in_transform() and torch.func.debug_unwrap(tensor) is not tensor


class LayerFunction(torch.autograd.Function):
    @classmethod
    def vmap(cls, info: Any, in_dims: Any, *inputs: Any) -> tuple[torch.Tensor, int]:
        """One call for each sample, since a dynamic scale must not span several."""

        def sample(index: int) -> Any:
            return pytree.tree_map(lambda x, axis: x if axis is None else x.select(axis, index), inputs, in_dims)

        return torch.stack([cls.apply(*sample(index)) for index in range(info.batch_size)]), 0  # type: ignore[no-untyped-call]
