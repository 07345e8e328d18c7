"""Where a row's scale or bias lies, if the kernel meets an operand's rows in another order than they have."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import gate_layouts

RUN = gl.constexpr(gate_layouts.RUN)


class GateOrder(NamedTuple):
    """A weight in one of `gate_layouts`. Pair p has the gate row `p * step`, and the up row `up` rows after that."""

    step: gl.tensor
    up: gl.tensor


class GatherOrder(NamedTuple):
    """Gathered tokens: row i is row `rows[i]` of the activations."""

    rows: gl.tensor


@gluon.jit
def given_rows(order: GateOrder | GatherOrder, rows: gl.tensor) -> gl.tensor:
    """Of rows that exist."""
    if len(order) == 1:
        given = gl.load(order.rows + rows)
    else:
        given = (rows // (2 * RUN) * RUN + rows % RUN) * order.step + rows // RUN % 2 * order.up
    return given
