"""What a pair of formats asks of the pipelines. Everything here is a compile-time constant.

The pipelines compute [rows, columns] = left @ right.T. Only wgmma's left operand can come from registers,
so the rows are the weight's and the columns are tokens, unless two 8-bit operands are `swapped`.
"""

import math
from dataclasses import dataclass, replace

from narrowgemm.backend import GemmProblem, Operand

from .strips import STEP

FP8 = ("e4m3fn", "e5m2")


@dataclass(frozen=True)
class Scaling:
    """Where one operand's scales apply: "none", "after" the sum, on each "step" of it, or "folded" into elements.

    `block` lines share a scale, or all of them if it is 0.
    """

    place: str = "none"
    stored_as: str = "float32"
    block: int = 1

    @property
    def spanned(self) -> bool:
        """Whether each step has one scale for every 128 lines."""
        return self.place == "step" and self.block % 128 == 0


@dataclass(frozen=True)
class Mode:
    """`left` is the left operand's stored element, and `right` the type in which wgmma reads the right one.

    `summing` is "direct" into the total, "short" through Hopper's fp8 accumulator, or "stepwise" under scales.
    A tile has `width` columns.
    """

    left: str
    right: str
    summing: str
    rows: Scaling
    columns: Scaling
    activation: str | None = None
    swapped: bool = False
    width: int = 128

    @property
    def right_bytes(self) -> int:
        return 2 if self.right in ("bfloat16", "float16") else 1

    @property
    def packed(self) -> bool:
        return self.left in ("e2m1", "int4")

    @property
    def left_step_bytes(self) -> int:
        """Shared memory for one row's step, with MXFP4's four offsets."""
        return STEP // 2 + 4 * (self.left == "e2m1") if self.packed else STEP

    @property
    def left_is_direct(self) -> bool:
        """Whether wgmma can read the left operand as it is stored."""
        return not self.packed and self.right_bytes == 1

    @property
    def pulls_back(self) -> bool:
        """See `ragged`. Tokens that share a scale must stay in line with its block."""
        return self.swapped or not self.columns.spanned

    @property
    def grain(self) -> int:
        """Where a span of 128 columns starts inside a tile, it is at a multiple of this."""
        return math.gcd(self.width, 128)

    @property
    def spans(self) -> int:
        """The most spans that a tile touches."""
        return math.ceil((128 - self.grain + self.width) / 128)

    def for_tile(self, columns: int, swapped: bool = False) -> "Mode":
        mode = replace(self, width=columns, swapped=swapped)
        return (
            replace(mode, left=self.right, right=self.left, rows=self.columns, columns=self.rows) if swapped else mode
        )


def unsupported_scales(operand: Operand) -> bool:
    format = operand.format
    if format is None:
        return False
    return format.block != (1, 32) if format.scale == "e8m0" else format.block[1] not in (None, STEP)


def _scaling(operand: Operand) -> Scaling:
    format = operand.format
    if format is None:
        return Scaling()
    place = "folded" if format.scale == "e8m0" else "step" if format.block[1] else "after"
    return Scaling(place, format.scale, format.block[0] or 0)


def mode_of(problem: GemmProblem, right: str) -> Mode:
    """MX activations have their scales folded as they are widened, and an MXFP4 weight leaves a factor per row."""
    rows = Scaling("after") if problem.w.element == "e2m1" else _scaling(problem.w)
    columns = _scaling(problem.a)
    if columns.place == "folded":
        columns = Scaling()
    if not problem.out.dtype.is_floating_point:
        rows = columns = Scaling()
    stepwise = "step" in (rows.place, columns.place) or rows.place == "folded"
    summing = "stepwise" if stepwise else "short" if right in FP8 else "direct"
    return Mode(problem.w.element, right, summing, rows, columns, problem.epilogue.activation)
