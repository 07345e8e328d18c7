"""Weights whose rows are ordered for a gate.

A thread's accumulator has rows r and r + 8 of every 16. So these layouts store 8 gate rows, then their 8 up rows, and
so on, and the epilogue finds each pair in one thread. Scales that the underlying layout leaves plain keep their order,
and `kernels.row_order` finds them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from narrowgemm_formats import LAYOUTS as PUBLIC_LAYOUTS
from narrowgemm_formats import Format, Layout

from . import weight_layouts

RUN = 8  # gate rows that lie together


def gate_layout_name(layout: str, interleaved: bool) -> str:
    return f"{'sm90' if layout == 'plain' else layout}_gate{'_interleaved' * interleaved}"


@dataclass(frozen=True)
class GateLayout(Layout):
    """`base`, of a weight whose gate rows precede its up rows, or alternate with them if `interleaved`."""

    base: Layout
    interleaved: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", gate_layout_name(self.base.name, self.interleaved))

    def rejects(self, format: Format, shape: Sequence[int]) -> str | None:
        if len(shape) < 2 or 0 in shape or shape[-2] % (2 * RUN):
            return f"it holds gate and up rows in runs of {RUN}"
        return self.base.rejects(format, shape)

    def stored_shapes(self, format: Format, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        return self.base.stored_shapes(format, shape)

    def _stored_order(self, rows: torch.Tensor) -> torch.Tensor:
        if self.interleaved:
            return torch.unflatten(rows, -2, (-1, RUN, 2)).transpose(-3, -2).flatten(-4, -2)
        return torch.unflatten(rows, -2, (2, -1, RUN)).transpose(-4, -3).flatten(-4, -2)

    def _given_order(self, rows: torch.Tensor) -> torch.Tensor:
        runs = torch.unflatten(rows, -2, (-1, 2, RUN))
        return (runs.transpose(-3, -2) if self.interleaved else runs.transpose(-4, -3)).flatten(-4, -2)

    def pack(
        self, data: torch.Tensor, scale: torch.Tensor, format: Format, shape: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        packs_scales = self.stored_shapes(format, shape)[1] is not None
        return self.base.pack(
            self._stored_order(data), self._stored_order(scale) if packs_scales else scale, format, shape
        )

    def unpack(
        self, data: torch.Tensor, scale: torch.Tensor, format: Format, shape: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        packs_scales = self.stored_shapes(format, shape)[1] is not None
        data, scale = self.base.unpack(data, scale, format, shape)
        return self._given_order(data), self._given_order(scale) if packs_scales else scale


LAYOUTS = tuple(
    GateLayout(base, interleaved)
    for base in (PUBLIC_LAYOUTS["plain"], *weight_layouts.LAYOUTS)
    for interleaved in (False, True)
)
