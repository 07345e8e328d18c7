"""The operands of a matrix instruction.

Weights are always its first operand, so that a lane's results are neighbours in a row of the output.
"""

from typing import NamedTuple

from .tracing import Value

ELEMENT_CODES = {"e4m3fn": 0, "e2m1": 4}  # as the f8f6f4 instructions of both architectures number them


class Fragment(NamedTuple):
    """16 rows by 128 of K. `select` tells the instruction which part of the register `scale` is this fragment's."""

    data: Value
    scale: Value = None
    select: int = 0
