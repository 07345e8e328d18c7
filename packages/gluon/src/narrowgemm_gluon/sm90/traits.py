"""What a pair of formats asks of the kernels. Everything here is a compile-time constant.

The kernels compute [rows, columns] = A @ B.T, where A and B are wgmma's operands. Only A can come from registers, so A
is the weight and B the activations, unless two 8-bit operands are `swapped`.
"""

import math
from dataclasses import dataclass, replace

from narrowgemm.backend import GemmProblem, Operand

FP8 = ("e4m3fn", "e5m2")

WARPGROUP_ROWS = 64  # of A, in every wgmma
K_TILE = 128  # elements along K that a main loop takes at a time
SPAN = 128  # rows of an operand that share a block scale


@dataclass(frozen=True)
class Scaling:
    """How one operand's scales apply.

    `place` is "none", "epilogue", "mainloop" (to a partial accumulator) or "folded" (into the elements).
    One scale covers `block` rows and `group` elements along K, where 0 stands for all of them.
    """

    place: str = "none"
    stored_as: str = "float32"
    block: int = 1
    group: int = 0

    @property
    def per_span(self) -> bool:
        """Whether the main loop needs only one scale for every SPAN rows."""
        return self.place == "mainloop" and self.block % SPAN == 0

    @property
    def per_k_tile(self) -> int:
        """How many scales of each row the main loop loads for a K tile."""
        return max(1, K_TILE // self.group) if self.place in ("mainloop", "folded") else 0


@dataclass(frozen=True)
class Traits:
    """`a_type` is A's stored element, and `b_type` the type in which wgmma reads B.

    `rows` are A's scales and `columns` are B's. A tile has `width` columns. `accumulation` is one of:

    "direct": wgmma adds into the accumulator.
    "promoted": wgmma adds fp8 products with too few bits, so it fills a partial accumulator, added on in float32.
    "scaled": likewise, with a partial accumulator for each scale group, which is scaled as it is added.
    """

    a_type: str
    b_type: str
    accumulation: str
    rows: Scaling
    columns: Scaling
    activation: str | None = None
    swapped: bool = False
    width: int = 128

    @property
    def b_bytes(self) -> int:
        """Of one element."""
        return 2 if self.b_type in ("bfloat16", "float16") else 1

    @property
    def packed(self) -> bool:
        """Whether A is a 4-bit weight, in one of `weight_layouts`."""
        return self.a_type in ("e2m1", "int4")

    @property
    def packed_scale_words(self) -> int:
        """32-bit words of block scales that TMA loads with each row's K tile of A."""
        return int(self.a_type == "e2m1")

    @property
    def a_row_bytes(self) -> int:
        """Shared memory for one row's K tile of A."""
        return K_TILE // 2 + 4 * self.packed_scale_words if self.packed else K_TILE

    @property
    def a_is_direct(self) -> bool:
        """Whether wgmma reads A from shared memory, as it is stored."""
        return not self.packed and self.b_bytes == 1

    @property
    def pulls_back(self) -> bool:
        """Whether a tile may start at any token. Tokens that share a scale must stay in line with its span."""
        return self.swapped or not self.columns.per_span

    @property
    def span_alignment(self) -> int:
        """Where a span starts inside a tile, it is at a multiple of this many columns."""
        return math.gcd(self.width, SPAN)

    @property
    def spans(self) -> int:
        """The most spans that a tile touches."""
        return math.ceil((SPAN - self.span_alignment + self.width) / SPAN)

    def for_tile(self, columns: int, swapped: bool = False) -> "Traits":
        traits = replace(self, width=columns, swapped=swapped)
        if not swapped:
            return traits
        return replace(traits, a_type=self.b_type, b_type=self.a_type, rows=self.columns, columns=self.rows)


def _scaling(operand: Operand) -> Scaling:
    format = operand.format
    if format is None:
        return Scaling()
    place = "folded" if format.scale == "e8m0" else "mainloop" if format.block[1] else "epilogue"
    return Scaling(place, format.scale, format.block[0] or 0, format.block[1] or 0)


def traits_of(problem: GemmProblem, b_type: str) -> Traits:
    """MX activations have their scales folded in as they are upcast, and an MXFP4 weight leaves a factor per row."""
    rows = Scaling("epilogue") if problem.w.element == "e2m1" else _scaling(problem.w)
    columns = _scaling(problem.a)
    if columns.place == "folded":
        columns = Scaling()
    if not problem.out.dtype.is_floating_point:
        rows = columns = Scaling()
    scaled = "mainloop" in (rows.place, columns.place) or rows.place == "folded"
    accumulation = "scaled" if scaled else "promoted" if b_type in FP8 else "direct"
    return Traits(problem.w.element, b_type, accumulation, rows, columns, problem.epilogue.activation)
