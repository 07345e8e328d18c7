"""Launch arguments that stand for a plan's tensors."""

from dataclasses import dataclass
from typing import Any

import torch

from narrowgemm.backend import Tensors


@dataclass(frozen=True)
class Pointer:
    """The address of one of the plan's tensors, as elements of `dtype`. `offset` counts bytes into a dense one."""

    name: str
    dtype: torch.dtype
    offset: int = 0

    def bind(self, tensors: Tensors) -> torch.Tensor:
        tensor = tensors[self.name].detach()
        if self.offset:
            tensor = tensor.view(-1).view(torch.uint8)[self.offset :]
        return tensor if tensor.dtype == self.dtype else tensor.view(self.dtype)


@dataclass(frozen=True)
class Descriptor:
    """A host-side TMA or TDM descriptor. `kind` is the architecture's `TensorDescriptor` class."""

    kind: Any
    pointer: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    layout: Any

    def bind(self, tensors: Tensors) -> Any:
        base = self.pointer.bind(tensors)
        return self.kind(base, list(self.shape), list(self.strides), list(self.block), self.layout)
