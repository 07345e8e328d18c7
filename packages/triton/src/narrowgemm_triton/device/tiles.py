"""Tiles of tensors with any strides."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from narrowgemm.backend import View

from ..launcher import Pointer


class Strided(NamedTuple):
    """A kernel's argument for a tensor."""

    base: Any
    strides: Any


def strided(name: str, view: View | None, dtype: torch.dtype | None = None) -> Strided | None:
    """One of the plan's tensors, as elements of `dtype` or of its own type."""
    return None if view is None else Strided(Pointer(name, dtype or view.dtype), view.strides)


@triton.jit
def addresses(tensor: Strided, matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """[rows, columns] of one matrix of a batch."""
    starts = tensor.base + matrix * tensor.strides[0] + rows[:, None] * tensor.strides[1]
    return starts + columns[None, :] * tensor.strides[2]
