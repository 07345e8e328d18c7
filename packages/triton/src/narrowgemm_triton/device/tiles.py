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


@triton.jit
def locate(R: tl.tensor, K: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's tile: its matrix, its rows, which of those exist, and its first column."""
    down, across = ((R - 1) // ROWS + 1).to(tl.int32), (K - 1) // COLUMNS + 1
    band = tl.program_id(0) // across
    rows = (band % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return (band // down).to(tl.int64), rows, rows < R, (tl.program_id(0) % across).to(tl.int64) * COLUMNS
