"""Preshuffled group scales: the words that one K tile needs of every row lie side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from narrowgemm_formats import SCALE_TYPES, TILINGS, Format, Layout, TiledLayout, Tiling

_GROUPS = (32, 64, 128)


@dataclass(frozen=True)
class GroupLayout(Layout):
    """With `t` scales in four bytes, that of row `r` and group `g` is at `(g // t) * rows * t + r * t + g % t`."""

    name: str
    data: Tiling | None

    def _tiled(self, format: Format, shape: Sequence[int]) -> TiledLayout:
        rows, per_word = max(format.scale_shape(shape)[-2], 1), 4 // np.dtype(SCALE_TYPES[format.scale]).itemsize
        return TiledLayout(self.name, self.data, Tiling((rows,), (per_word,), (0, 1)))

    def rejects(self, format: Format, shape: Sequence[int]) -> str | None:
        if len(shape) < 2 or format.block[1] not in _GROUPS:
            return "it holds matrices with a scale for every 128, 64 or 32 elements of K"
        return None

    def stored_shapes(self, format: Format, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        return self._tiled(format, shape).stored_shapes(format, shape)

    def pack(self, data: Any, scale: Any, format: Format, shape: Sequence[int]) -> tuple[Any, Any]:
        return self._tiled(format, shape).pack(data, scale, format, shape)

    def unpack(self, data: Any, scale: Any, format: Format, shape: Sequence[int]) -> tuple[Any, Any]:
        return self._tiled(format, shape).unpack(data, scale, format, shape)


GROUP_LAYOUTS = (GroupLayout("gfx950_group", TILINGS["weight_16x16"]), GroupLayout("gfx950_group_scales", None))
