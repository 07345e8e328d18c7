"""Launch arguments that stand for a plan's tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from narrowgemm.backend import Tensors


@dataclass(frozen=True)
class Pointer:
    """The address of one of the plan's tensors, as elements of `dtype`. `offset` counts bytes into a dense one.

    In a descriptor with `box_rows`, `offset` may be a negative multiple of 16, for a tensor of any strides.
    """

    name: str
    dtype: torch.dtype
    offset: int = 0

    def bind(self, tensors: Tensors) -> torch.Tensor:
        """A negative offset is left out: such a launch binds only to compile, and then takes addresses."""
        tensor = tensors[self.name].detach()
        if self.offset > 0:
            tensor = tensor.view(-1).view(torch.uint8)[self.offset :]
        return tensor if tensor.dtype == self.dtype else tensor.view(self.dtype)


@dataclass(frozen=True)
class Descriptor:
    """A host-side TMA or TDM descriptor. `kind` is the architecture's `TensorDescriptor` class.

    The kernel is compiled for `block`, whose sides are powers of two. With `box_rows` (NVIDIA only), each transfer
    moves that many entries of the first axis instead; the kernel must expect their bytes and have room for them.
    """

    kind: Any
    pointer: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    layout: Any
    box_rows: int | None = None

    def over(self, base: Any) -> Any:
        """Triton's descriptor, which starts at a tensor or at an `Address`."""
        return self.kind(base, list(self.shape), list(self.strides), list(self.block), self.layout)


@dataclass(frozen=True)
class Address:
    """As much of a tensor as Triton reads to launch a kernel that is already compiled."""

    value: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.value


def substitute(argument: Any, resolve: Callable[[Pointer], Any]) -> Any:
    """The argument as Triton takes it, with what `resolve` gives for each pointer in it."""
    if isinstance(argument, Pointer):
        return resolve(argument)
    if isinstance(argument, Descriptor):
        return argument.over(resolve(argument.pointer))
    if isinstance(argument, tuple):
        parts = [substitute(part, resolve) for part in argument]
        return getattr(argument, "_make", tuple)(parts)
    return argument
