"""What a pair of formats asks of the kernels. Everything here is a compile-time constant.

The kernels compute [rows, columns] = A @ B.T, where A and B are wgmma's operands. Only A can come from registers, so A
is the weight and B the activations, unless two 8-bit operands are `swapped`.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import Format

from .weight_layouts import GROUPED_INT4, NVFP4_SHIFT

FP8 = ("e4m3fn", "e5m2")

WARPGROUP_ROWS = 64  # of A, in every wgmma
K_TILE = 128  # elements along K that a main loop takes at a time
SPAN = 128  # rows of an operand that share a block scale

_SCALE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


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
        """How many scale groups a K tile has."""
        return K_TILE // self.group if self.group else 1


@dataclass(frozen=True)
class PackedScales:
    """A 4-bit weight's scales that TMA loads with its elements: `count` entries of `size` bytes to a row's K tile.

    Dequantization multiplies in e2m1's. int4's apply where the rows' `Scaling` says.
    """

    stored_as: str = "none"
    count: int = 0
    size: int = 4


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
    packed_scales: PackedScales = PackedScales()
    zero_points: bool = False
    swapped: bool = False
    width: int = 128
    gated_columns: bool = False  # B is a weight in one of `gate_layouts`
    stages_token_scales: bool = False  # see `kernels.token_scales`

    @property
    def b_bytes(self) -> int:
        """Of one element."""
        return 2 if self.b_type in ("bfloat16", "float16") else 1

    @property
    def packed(self) -> bool:
        """Whether A is a 4-bit weight, in one of `weight_layouts`."""
        return self.a_type in ("e2m1", "int4")

    @property
    def partials(self) -> int:
        """How many partial accumulators a K tile fills, one after another."""
        return self.rows.per_k_tile if self.rows.place == "mainloop" else 1

    @property
    def rounds_weights(self) -> bool:
        """Whether dequantization rounds, which only `fast_accum` allows."""
        return self.a_type == "int4" and self.rows.place == "folded"

    @property
    def accumulator_factor(self) -> float:
        """What dequantization leaves out of every weight, for the epilogue to multiply back."""
        return NVFP4_SHIFT if self.a_type == "e2m1" and self.packed_scales.stored_as == "e4m3fn" else 1.0

    @property
    def a_row_bytes(self) -> int:
        """Shared memory for one row's K tile of A."""
        return K_TILE // 2 + self.packed_scales.count * self.packed_scales.size if self.packed else K_TILE

    @property
    def a_is_direct(self) -> bool:
        """Whether wgmma reads A from shared memory, as it is stored."""
        return not self.packed and self.b_bytes == 1

    @property
    def scales_each_token(self) -> bool:
        """Whether the main loop needs a scale for each column."""
        return self.columns.place == "mainloop" and not self.columns.per_span

    @property
    def swaps(self) -> bool:
        """A scale for each token is cheap along the rows, where a thread has two, and costly along the columns."""
        return self.a_is_direct and self.columns.place == "mainloop"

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


def is_folded(format: Format | None) -> bool:
    """Whether it has MX or NVFP4 scales, whose products with the elements are exact in bf16."""
    return format is not None and (format.global_scale or (format.scale == "e8m0" and format.block == (1, 32)))


def _scaling(format: Format) -> Scaling:
    block, group = format.block[0] or 0, format.block[1] or 0
    if format.zero_point:  # they are loaded with the main loop's scales, so a whole row's is loaded for each K tile
        return Scaling("mainloop", format.scale, block, group or K_TILE)
    return Scaling("folded" if is_folded(format) else "mainloop" if group else "epilogue", format.scale, block, group)


def _activation_scaling(format: Format | None, b_type: str) -> Scaling:
    """The first pass folds block scales in. That leaves a float32 for each row: a global scale, or e5m2's factor."""
    if format is None or is_folded(format):
        return Scaling("epilogue") if format and (format.global_scale or b_type == "e5m2") else Scaling()
    return _scaling(format)


def _may_fold(format: Format, layout: str, b_type: str) -> bool:
    """Whether `fast_accum` folds int4's scales, which pays for small groups and beside zero points.

    bf16 has the range for a scale of any type, and fp16 only for its own.
    """
    in_range = b_type == "bfloat16" or b_type == format.scale == "float16"
    return in_range and format.element == "int4" and (layout in GROUPED_INT4 or format.zero_point)


def _weight_scaling(format: Format, layout: str, folds: bool) -> tuple[Scaling, PackedScales]:
    scaling = replace(_scaling(format), place="folded") if folds else _scaling(format)
    if format.element == "e2m1":  # which leaves a float32 for each row: MXFP4's factor, or NVFP4's global scale
        return Scaling("epilogue"), PackedScales(format.scale, scaling.per_k_tile // 4)
    if layout not in GROUPED_INT4:
        return scaling, PackedScales()
    return scaling, PackedScales(format.scale, scaling.per_k_tile, _SCALE_BYTES.get(format.scale, 1))


@cache
def _traits(
    a: Format | None, w: Format, layout: str, b_type: str, fast_accum: bool, raw: bool, activation: str | None
) -> Traits:
    """A `raw` product is of the elements alone."""
    rows, packed = _weight_scaling(w, layout, fast_accum and _may_fold(w, layout, b_type))
    columns = _activation_scaling(a, b_type)
    if raw:
        rows = columns = Scaling()
    scaled = "mainloop" in (rows.place, columns.place) or (rows.place == "folded" and w.element != "int4")
    accumulation = "scaled" if scaled else "promoted" if b_type in FP8 else "direct"
    return Traits(w.element, b_type, accumulation, rows, columns, activation, packed, w.zero_point)


def traits_of(problem: GemmProblem, b_type: str) -> Traits:
    a, w, raw = problem.a, problem.w, not problem.out.dtype.is_floating_point
    return _traits(a.format, w.format, w.layout, b_type, problem.fast_accum, raw, problem.epilogue.activation)
