"""The bare calls have no gradients. Where autograd is recording, `backward` through one raises, and is never wrong."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling

from .._dispatch.torch_internals import is_func_wrapper
from .._tensor.qtensor import QTensor


# An op, so that a compiled forward pass does not raise merely because its backward pass was traced.
@torch.library.custom_op("narrowgemm::no_gradient", mutates_args=())
def _no_gradient(gradient: torch.Tensor, call: str) -> torch.Tensor:
    raise RuntimeError(
        f"narrowgemm's {call} has no gradient; use narrowgemm.nn.Linear on a float input, which has one, "
        "or detach the call's inputs"
    )


@_no_gradient.register_fake
def _(gradient: torch.Tensor, call: str) -> torch.Tensor:
    return gradient.new_empty(())


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: str, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.call, ctx.inputs = call, [(tensor.shape, tensor.dtype) for tensor in inputs]
        return result.clone() if is_compiling() else result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        failed = _no_gradient(gradient, ctx.call)
        return None, None, *[failed.to(dtype).expand(shape) for shape, dtype in ctx.inputs]


def refuse_tangents(call: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """Forward mode would take a result that has no tangent for a constant."""
    for name, tensor in tensors.items():
        if unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"narrowgemm's {call} has no forward-mode derivative, but {name} has a tangent")


def refuse_wrappers(call: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """A tensor that torch.func has wrapped has no address, and hides whether it needs a gradient."""
    for name, tensor in tensors.items():
        if is_func_wrapper(tensor):
            raise NotImplementedError(
                f"narrowgemm's {call} does not run under torch.func, which has wrapped {name}; "
                "use a batch dimension, or narrowgemm.nn.Linear"
            )


def recorded(*values: QTensor | torch.Tensor | None) -> list[torch.Tensor]:
    """Those inputs of a call whose gradients autograd would want."""
    tensors = []
    for value in values if torch.is_grad_enabled() else ():
        tensor = value._history if isinstance(value, QTensor) else value
        if tensor is not None and tensor.requires_grad:
            tensors.append(tensor)
    return tensors


def without_gradient(call: str, result: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
    """A new tensor that the call has made of `recorded` inputs."""
    if not inputs or not result.is_floating_point():
        return result
    tied: torch.Tensor = _NoGradient.apply(call, result, *inputs)  # type: ignore[no-untyped-call]
    return tied


def overwritten(call: str, written: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
    """A tensor of the caller's that the call has written. Autograd learns of that, as of any operation in place."""
    if torch.is_grad_enabled() and (inputs or written.grad_fn is not None) and written.is_floating_point():
        return written.copy_(without_gradient(call, written.detach().clone(), inputs or [written]))
    if not is_compiling():
        torch.autograd.graph.increment_version(written)
    return written
