"""Control flow and small arithmetic for helpers, whose `for` and `if` FlyDSL does not rewrite."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast, dataclass_transform

import flydsl.expr as fx
from flydsl.expr import rocdl
from flydsl.expr.typing import as_dsl_value

from ..flydsl_internals import ir, scf

Value = Any  # a traced scalar or vector. Indices are unsigned, so that `//` and `%` by a power of two are one shift
State = TypeVar("State")
Item = TypeVar("Item")


@dataclass_transform()
def struct(fields: type[Item]) -> type[Item]:
    """Kernel arguments by name: plain numbers on the host, and values in the kernel."""
    return cast(type[Item], fx.struct(fields))


def mapped(function: Callable[[Value], Any], nest: Any) -> Any:
    """The same nest of lists, tuples and dicts, with `function` of each value in its place."""
    if isinstance(nest, dict):
        return {key: mapped(function, part) for key, part in nest.items()}
    if isinstance(nest, list | tuple):
        return getattr(nest, "_make", type(nest))([mapped(function, part) for part in nest])
    return function(nest)


def _leaves(nest: Any) -> list[Value]:
    found: list[Value] = []
    mapped(found.append, nest)
    return found


def loop(stop: Value, step: int, state: State, body: Callable[[Value, State], State]) -> State:
    """`state = body(i, state)` for i in `range(0, stop, step)`, as a loop on the device that runs at least once.

    The state is any nest of lists, tuples and dicts of values.
    """
    nesting, exemplars = state, [fx.Uint32(0), *_leaves(state)]

    def rebuilt(values: Sequence[Value]) -> tuple[Value, State]:
        typed = (as_dsl_value(value, like) for value, like in zip(values, exemplars, strict=True))
        return next(typed), mapped(lambda _: next(typed), nesting)

    initial = [value.ir_value() for value in exemplars]
    types = [value.type for value in initial]
    operation = scf.WhileOp(types, initial)
    with ir.InsertionPoint(work := operation.before.blocks.append(*types)):
        index, state = rebuilt(work.arguments)
        following = [index + step, *_leaves(body(index, state))]
        scf.ConditionOp((following[0] < stop).ir_value(), [value.ir_value() for value in following])
    with ir.InsertionPoint(repeat := operation.after.blocks.append(*types)):
        scf.YieldOp(repeat.arguments)
    return rebuilt(operation.results)[1]


def branch(condition: Value, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    """An `if` on the device, for a condition that all lanes share."""
    operation = scf.IfOp(condition.ir_value(), has_else=True)
    for block, body in ((operation.then_block, then), (operation.else_block, otherwise)):
        with ir.InsertionPoint(block):
            body()
            scf.YieldOp([])


def keep_order() -> None:
    """The compiler moves no instruction across this point."""
    rocdl.sched_barrier(0)


def share(items: Sequence[Item], part: int, parts: int) -> Sequence[Item]:
    """One of `parts` nearly equal runs of `items`, the longer ones first; empty past the last."""
    return items[-(-len(items) * part // parts) : -(-len(items) * (part + 1) // parts)]


def uniform(value: Value) -> Value:
    """Moves a value that all lanes share to a scalar register, where whatever is computed from it then stays."""
    return fx.Uint32(rocdl.readfirstlane(fx.Uint32.ir_type, value))


def least(a: Value, b: Value) -> Value:
    return (a < b).select(a, b)


def excess(a: Value, b: Value) -> Value:
    """`max(a - b, 0)`. In signed numbers, because the scalar unit has no saturating subtraction."""
    return fx.Uint32(fx.max(fx.Int32(a - b), fx.Int32(0)))


def joined(vectors: Sequence[Value]) -> Value:
    """The concatenation of a power of two of equally long vectors."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = joined(share(vectors, 0, 2)), joined(share(vectors, 1, 2))
    return low.shuffle(high, list(range(2 * len(low))))


def pieces(vector: Value, length: int) -> list[Value]:
    return [vector.shuffle(vector, list(range(first, first + length))) for first in range(0, len(vector), length)]
