"""One description of a preshuffle that both does and undoes it, in numpy and in torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .format import Shape, ceil_div

Array = Any  # a numpy array or a torch tensor; this package does not import torch


def _permuted(array: Array, axes: Sequence[int]) -> Array:
    return array.transpose(axes) if isinstance(array, np.ndarray) else array.permute(*axes)


def _padded(array: Array, shape: Shape, fill: int) -> Array:
    if tuple(array.shape) == shape:
        return array
    is_numpy = isinstance(array, np.ndarray)
    padded = np.full(shape, fill, array.dtype) if is_numpy else array.new_full(shape, fill)
    padded[..., : array.shape[-2], : array.shape[-1]] = array
    return padded


@dataclass(frozen=True)
class Tiling:
    """Matrices cut into tiles, which are stored one after another, row of tiles by row of tiles.

    A tile's row index splits into the digits `rows` and its column index into `columns`, most
    significant first. `order` lists those digits as they are stored, outermost first: 0 is the
    first of `rows`, and `len(rows)` the first of `columns`. Ragged edges are padded with `fill`.
    """

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    order: tuple[int, ...]
    fill: int = 0

    @property
    def tile(self) -> tuple[int, int]:
        return math.prod(self.rows), math.prod(self.columns)

    def stored_shape(self, shape: Sequence[int]) -> Shape:
        padded = [ceil_div(extent, size) * size for extent, size in zip(shape[-2:], self.tile, strict=True)]
        return (*shape[:-2], *padded)

    def shuffle(self, array: Array) -> Array:
        """[..., R, C] to the same matrices padded to whole tiles, their elements in stored order."""
        if array.ndim < 2:
            raise ValueError(f"array has shape {list(array.shape)}; use [..., rows, columns]")
        stored = self.stored_shape(array.shape)
        digits, axes = self._digits(stored)
        return _permuted(_padded(array, stored, self.fill).reshape(digits), axes).reshape(stored)

    def unshuffle(self, array: Array, shape: Sequence[int]) -> Array:
        """The inverse of `shuffle`, for matrices whose shape ended in `shape[-2:]`."""
        stored = self.stored_shape((*array.shape[:-2], *shape[-2:]))
        if tuple(array.shape) != stored:
            raise ValueError(f"array has shape {list(array.shape)}; {list(shape)} is stored as {list(stored)}")
        digits, axes = self._digits(stored)
        tiles = array.reshape([digits[axis] for axis in axes])
        matrices = _permuted(tiles, [axes.index(axis) for axis in range(len(axes))]).reshape(stored)
        return matrices[..., : shape[-2], : shape[-1]]

    def _digits(self, stored: Shape) -> tuple[Shape, list[int]]:
        """The plain array's shape with every digit an axis, and those axes in stored order."""
        down, across = math.prod(stored[:-1]) // self.tile[0], stored[-1] // self.tile[1]
        inside = [digit + 1 + (digit >= len(self.rows)) for digit in self.order]
        return (down, *self.rows, across, *self.columns), [0, len(self.rows) + 1, *inside]


_E8M0_ONE = 127

TILINGS = {
    "weight_16x16": Tiling((16,), (16,), (0, 1)),
    "weight_32x16": Tiling((32,), (16,), (0, 1)),
    "scale_gfx950": Tiling((2, 16), (2, 4), (3, 1, 2, 0), _E8M0_ONE),
    "scale_gfx1250_32x4": Tiling((32,), (4,), (0, 1), _E8M0_ONE),
    "scale_gfx1250_16x4": Tiling((16,), (4,), (0, 1), _E8M0_ONE),
    "scale_gfx1250_32x8": Tiling((32,), (8,), (0, 1), _E8M0_ONE),
}
