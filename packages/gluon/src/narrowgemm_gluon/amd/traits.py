"""The operands of a GEMM as the compile-time constants that the kernels read."""

import math
from dataclasses import dataclass

from narrowgemm.backend import GemmProblem, Operand, View

from .limits import LONGEST_OFFSET, WORD, within_reach

MX_BLOCK = 32
MATRIX_K = 128  # of the widest matrix instruction
FLOATS = ("bfloat16", "float16")

_MATRIX_TYPES = {"e4m3fn": "e4m3", "int4": "e4m3"}


@dataclass(frozen=True)
class OperandTraits:
    """`scaling` says where an operand's scales apply.

    "none": it has none. "row": in the epilogue. "mx": inside the matrix instruction, or the upcast to bfloat16.
    "group": on the partial accumulator of each group. "folded row" and "folded group" face scales that change along K,
    and give the matrix instruction a part of their exponent; see `fold_exponent`.

    `scale_order` is how they lie in memory: "plain", "gfx950 tiles" or "gfx1250 tiles" of MX scales, "by group" as in
    the gfx950_group layouts, or "by column" for MX scales whose rows are adjacent.
    """

    index: int  # 0 for activations and 1 for weights
    element: str
    bits: int
    matrix_type: str  # in which the matrix instruction takes it
    lane_k: int  # consecutive elements that one lane gives the matrix instructions
    shuffled: bool  # in tiles of 16 rows by 16 bytes
    scaling: str
    scale: str
    scale_bytes: int
    scale_order: str
    group: int  # elements of K under one scale, or 0 for all
    block_rows: int  # under one scale
    shared_rows: int  # so many rows from a tile's origin, or from a multiple of this past it, have the same scales

    @property
    def upcast(self) -> bool:
        """Whether its elements are upcast in registers."""
        return self.bits == 4 and self.matrix_type != "e2m1"

    @property
    def streams_scales(self) -> bool:
        """Whether the main loop loads scales."""
        return self.group > 0

    @property
    def scales_partials(self) -> bool:
        return self.scaling in ("group", "folded group")

    @property
    def word_k(self) -> int:
        """The elements of K that one word of a row's scales covers."""
        return self.group * WORD // self.scale_bytes

    def stage_words(self, k: int) -> int:
        """The words of a row's scales that a K tile loads."""
        return max(k, self.scale_run) // self.word_k

    @property
    def scale_run(self) -> int:
        """The fewest elements of K whose scales can be loaded on their own."""
        return 2 * self.word_k if self.scale_order == "gfx950 tiles" else self.word_k

    @property
    def row_tile(self) -> int:
        """Its layout interleaves so many rows."""
        return 32 if self.scale_order.endswith("tiles") else 16 if self.shuffled else 1


@dataclass(frozen=True)
class Traits:
    """`halves` is 2 where a tile takes as many rows from the weight's up half as from its gate half, and else 1.

    It is 1 too, and the gate is left to the reduction, if the up half starts inside a tile of the weight's layout or
    the matrix spans 2 GiB.

    With `scaled_wmma_only`, gfx1250 multiplies narrow floats by the 16 x 16 scaled instruction alone.
    """

    a: OperandTraits
    w: OperandTraits
    halves: int
    scaled_wmma_only: bool

    def block_width(self, n: int) -> int:
        """Gluon's shapes are powers of two, so a tile's `n` columns, or each half of them, are cut into such blocks."""
        width = n // self.halves
        return width & -width

    @property
    def partial_k(self) -> int:
        """The elements of K in one partial accumulator, or 0 if there is none."""
        return self.w.group if self.w.scales_partials else self.a.group if self.a.scales_partials else 0


def is_ragged(problem: GemmProblem) -> bool:
    """Whether the device decides which rows a tile has."""
    return problem.scheduler.grouped or problem.scheduler.counts is not None


def gate_halves(problem: GemmProblem) -> int:
    """2 if the weight's rows are those of a gate and then those of an up projection, else 1."""
    return 2 if problem.epilogue.gate and not problem.epilogue.gate.interleaved else 1


def _is_by_column(scale: View) -> bool:
    """Whether every word holds the byte-sized scales of four rows."""
    whole_words = all(count % WORD == 0 for count in (scale.strides[0], scale.strides[2], scale.shape[1]))
    return scale.aligned and scale.strides[1] == 1 and whole_words and within_reach(scale)


def _scalings(problem: GemmProblem) -> tuple[str, str]:
    a, w = problem.a.format, problem.w.format
    assert w is not None
    if a is None:
        return "none", "mx" if (problem.a.element, w.element) == ("bfloat16", "e2m1") else "group"
    first, second = ({None: "row", MX_BLOCK: "mx"}.get(format.block[1], "group") for format in (a, w))
    if first == second == "group":  # the cheaper to fold: one scale for a block of weights, else a lane's own row
        return ("group", "folded group") if w.block[0] != 1 else ("folded group", "group")
    if first == second:
        return first, second
    return first.replace("row", "folded row"), second.replace("row", "folded row")


def _lane_k(problem: GemmProblem, w_scaling: str) -> int:
    """Both operands deal K to the lanes alike. A lane takes 16 packed bytes if one partial accumulator has so many."""
    if problem.target.name == "gfx1250":
        return 16
    if problem.a.format is None and w_scaling == "group":
        assert problem.w.format is not None
        return (problem.w.format.block[1] or MATRIX_K) // 4
    return 32 if problem.a.format is None or "int4" in (problem.a.element, problem.w.element) else 16


def traits_of(problem: GemmProblem) -> Traits:
    scalings, halves = _scalings(problem), gate_halves(problem)
    lane_k = _lane_k(problem, scalings[1])

    def operand_traits(index: int, operand: Operand, alignment: int) -> OperandTraits:
        """Tiles start at multiples of `alignment` rows, as well as of their own size. 0 stands for any multiple."""
        format, scale, layout = operand.format, operand.scale, operand.layout
        block_rows, group = format.block if format else (None, None)
        if layout.startswith("aiter_gfx"):
            order = f"{problem.target.name} tiles"
        elif layout.startswith("gfx950_group"):
            order = "by group"
        else:
            in_words = problem.target.name == "gfx950" and scalings[index] == "mx" and alignment % WORD == 0
            order = "by column" if in_words and scale and _is_by_column(scale) else "plain"
        multiplied = operand.element if problem.a.format else problem.a.element
        return OperandTraits(
            index=index,
            element=operand.element,
            bits=8 // format.per_byte if format else 16,
            matrix_type=_MATRIX_TYPES.get(multiplied, multiplied),
            lane_k=lane_k,
            shuffled=layout != "plain" and not layout.endswith("_scales"),
            scaling=scalings[index],
            scale=format.scale if format else "none",
            scale_bytes=scale.dtype.itemsize if scale else WORD,
            scale_order=order,
            group=group or 0,
            block_rows=block_rows or 1,
            shared_rows=math.gcd(block_rows or 1, alignment),
        )

    a = operand_traits(0, problem.a, int(is_ragged(problem)))
    w = operand_traits(1, problem.w, problem.n // 2 if halves == 2 else 0)
    # TDM cannot give the rows of a tile different blocks of scales.
    alignment = max(w.row_tile, 16 if problem.target.name == "gfx1250" and w.block_rows > 1 else 1)
    near = all(
        view._replace(shape=(1, *view.shape[1:])).span_bytes < LONGEST_OFFSET for view in problem.w.parts.values()
    )
    halves = halves if near and problem.n // 2 % alignment == 0 else 1
    # Nothing says that the two fp4 instructions round alike, and only large tiles can use the wider.
    one_fp4_instruction = problem.batch_invariant and problem.target.name == "gfx1250" and a.element == "e2m1"
    return Traits(a, w, halves, problem.target.first_stepping or one_fp4_instruction)
