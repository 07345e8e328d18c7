"""Torch's private names. Each is looked up on import, and has a stand-in if it is gone.

Most are here for their speed: the public way to each costs the host several microseconds a call. The only others are
the hooks that torch documents for subclasses of its modules and tensors, which `nn` implements.
"""

import importlib
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch.autograd import forward_ad


def _private(module: str, name: str, otherwise: Any) -> Any:
    try:
        return reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return otherwise


current_device: Callable[[], int] = _private("torch._C", "_cuda_getDevice", torch.cuda.current_device)

current_stream: Callable[[int], int] = _private(
    "torch._C", "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)

# Inductor's allocator, of (shape, strides, dtype). It skips the dispatcher, which costs as much as the allocation.
empty_on_current_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = _private(
    "torch._C",
    "_dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)

# Whether a tracer such as make_fx may be watching. Where we cannot tell, every call goes through its torch op.
in_dispatch_mode: Callable[[], bool] = _private(
    "torch.utils._python_dispatch", "is_in_torch_dispatch_mode", lambda: True
)


_is_excluded: Callable[[Any], bool] = _private("torch._C", "_dispatch_tls_is_dispatch_key_excluded", lambda key: False)
_AUTOGRAD = _private("torch._C", "DispatchKey.AutogradFunctionality", None)


def in_forward_ad() -> bool:
    """Whether a tensor may have a forward-mode tangent. Below autograd, as in `__torch_dispatch__`, none has."""
    return getattr(forward_ad, "_current_level", -1) >= 0 and not _is_excluded(_AUTOGRAD)


# Whether `vmap`, `grad` or their like is running, and whether it has wrapped a tensor, which then has no address.
func_is_active: Callable[[], bool] = _private("torch._C", "_are_functorch_transforms_active", lambda: False)
is_func_wrapper: Callable[[torch.Tensor], bool] = _private(
    "torch._C", "_functorch.is_functorch_wrapped_tensor", lambda tensor: False
)

# Without these, our containers are opaque to torch.export, which then says so.
register_pytree_node: Callable[..., None] = _private(
    "torch.utils._pytree", "register_pytree_node", lambda *arguments, **keywords: None
)
attribute_key: Callable[[str], Any] = _private("torch.utils._pytree", "GetAttrKey", str)

# How a graph with no side effects holds an op that overwrites a tensor. Without it, vLLM's norms are not fused.
auto_functionalized: Any = _private("torch._higher_order_ops.auto_functionalize", "auto_functionalized", None)
