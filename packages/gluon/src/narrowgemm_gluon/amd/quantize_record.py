"""What the records of the AMD MX quantizers share. Nothing here imports Triton before `plan`."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from narrowgemm.backend import Plan, QuantizeKernel, QuantizeProblem
from narrowgemm_formats import ceil_div
from narrowgemm_triton.toolchain import triton_rejects

from .limits import LONGEST_STRIDE, OLDEST_TRITON, OPTIONS, within_reach

_BLOCK = 32
_LONGEST_GRID = 65535  # along its second and third axes


@dataclass(frozen=True)
class Strip:
    """The `rows`, and the `blocks` of each, that one workgroup of `waves` encodes."""

    rows: int
    blocks: int
    waves: int

    def grid(self, problem: QuantizeProblem) -> tuple[int, int, int]:
        """It covers the rows that pad a tiled layout, whose scales are written too."""
        assert problem.out.scale is not None
        batch, _, k = problem.x.shape
        return ceil_div(k, self.blocks * _BLOCK), ceil_div(problem.out.scale.shape[1], self.rows), batch


class MxQuantizer(QuantizeKernel[Strip]):
    backend = "gluon"
    rank = 100
    target: str
    oldest_triton = OLDEST_TRITON
    strips: tuple[Strip, ...]  # largest first

    @abstractmethod
    def function(self) -> Any: ...

    def rejects(self, problem: QuantizeProblem) -> str | None:
        k = problem.x.shape[2]
        if problem.static or (problem.format.scale, problem.format.block) != ("e8m0", (1, _BLOCK)):
            return f"it finds e8m0 scales for blocks of {_BLOCK}"
        if k % _BLOCK or not problem.x.rows_aligned:
            return f"it needs rows of whole blocks of {_BLOCK}, contiguous and aligned to 16 bytes"
        if k >= LONGEST_STRIDE or not within_reach(problem.x):
            return f"it needs rows under {LONGEST_STRIDE} bytes apart"
        scale, data = problem.out.scale, problem.out.data
        assert scale is not None
        dense_scales = problem.out.layout == "plain" or scale.strides[1:] == (scale.shape[2], 1)
        if not (data.rows_aligned and within_reach(data) and within_reach(scale) and dense_scales):
            return f"it needs outputs with aligned rows and strides under {LONGEST_STRIDE} bytes"
        if not self.configs(problem):
            return f"it takes up to {_LONGEST_GRID} matrices of up to {_LONGEST_GRID * self.strips[0].rows} rows"
        return triton_rejects(self.oldest_triton)

    def configs(self, problem: QuantizeProblem) -> Sequence[Strip]:
        """The largest strip that gives every CU several, else the smallest."""
        legal = [strip for strip in self.strips if max(strip.grid(problem)) <= _LONGEST_GRID]
        filling = [strip for strip in legal if math.prod(strip.grid(problem)) >= 4 * problem.target.compute_units]
        return filling + [strip for strip in reversed(legal) if strip not in filling]

    def plan(self, problem: QuantizeProblem, config: Strip) -> Plan:
        from narrowgemm_triton.device.format_constants import FormatConstants
        from narrowgemm_triton.launcher import Launch, Pointer

        x, out = problem.x, problem.out
        assert out.scale is not None
        arguments = (
            *(Pointer("x", x.dtype), x.strides[:2], Pointer("data", torch.uint8), out.data.strides[:2]),
            *(
                Pointer("scale", torch.uint8),
                *out.scale.strides[:2],
                None if out.scale.strides[2] == 1 else out.scale.strides[2],
            ),
            *(x.shape[1], x.shape[2] // _BLOCK),
            *(FormatConstants.of(problem.format, problem.rounding), problem.rounding in ("floor", "even")),
            *(out.layout != "plain", config.rows, config.blocks),
        )
        return Plan((Launch(self.function(), config.grid(problem), arguments, {"num_warps": config.waves, **OPTIONS}),))
