"""One operand of a GEMM as the compile-time constants that the kernels read."""

from dataclasses import dataclass

from narrowgemm.backend import GemmProblem, Operand
from narrowgemm_formats import Format

from .tiles import STEP_BYTES

_MATRIX_TYPES = {"e4m3fn": "e4m3", "e5m2": "e5m2", "e2m1": "e2m1", "int8": "int8", "int4": "e4m3"}


@dataclass(frozen=True)
class Side:
    """`scaling` says where its scales apply.

    "row": after the loop. "mx": inside the matrix instruction. "group": the exponent inside the instruction
    and the rest on each step's sum. "folded row", which faces a "group": the exponent inside, the rest after.
    """

    index: int  # 0 for activations and 1 for weights
    element: str
    matrix_type: str
    step: int  # elements of K in each trip through the main loop
    step_bytes: int
    shuffled: bool  # in tiles of 16 rows by 16 bytes
    scaling: str
    scale: str
    block_rows: int
    tiled_scales: bool


def formats(problem: GemmProblem) -> tuple[Format, Format]:
    assert problem.a.format is not None
    assert problem.w.format is not None
    return problem.a.format, problem.w.format


def step_elements(problem: GemmProblem) -> int:
    return STEP_BYTES * (2 if problem.w.element == "e2m1" else 1)


def sides(problem: GemmProblem) -> tuple[Side, Side]:
    grouped = any(format.block[1] for format in formats(problem))

    def side(index: int, operand: Operand, format: Format) -> Side:
        if format.block[1] is None:
            scaling = "folded row" if grouped else "row"
        else:
            scaling = "mx" if format.element == "e2m1" else "group"
        return Side(
            index=index,
            element=format.element,
            matrix_type=_MATRIX_TYPES[format.element],
            step=step_elements(problem),
            step_bytes=step_elements(problem) // format.per_byte,
            shuffled=operand.layout != "plain" and not operand.layout.endswith("_scales"),
            scaling=scaling,
            scale=format.scale,
            block_rows=format.block[0] or 1,
            tiled_scales=operand.layout not in ("plain", "aiter_16x16"),
        )

    a_format, w_format = formats(problem)
    return side(0, problem.a, a_format), side(1, problem.w, w_format)
