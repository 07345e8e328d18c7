"""The scalar unit's arithmetic, and what it leaves in SCC."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._errors import Unsupported
from .._machine.arrays import Array
from .._machine.program import Step
from .._machine.state import EXEC, SCC, Waves
from . import numbers
from .operands import Decoding, bits_writer, family, rounded, typed
from .operations import COMPARISONS, OPERATIONS, Function, Operation, field, left, ones, right
from .syntax import Operand

_SCC = Operand("scc", "s", SCC)
_SETS_SCC_IF_NONZERO = re.compile(r"(not|n?and|n?or|xn?or|andn2|orn2|and_not1|or_not1|lshl|lshr|ashr|bfe|abs|bcnt1)_.*")
_SCALAR_ONLY = {
    **{
        f"bfe_{kind}": Operation(kind, (kind, "u32"), lambda a, b: field(a, b, b >> 16 & 0x7F))
        for kind in ("i32", "u32", "i64", "u64")
    },
    **{f"bcnt1_i32_{kind}": Operation("u32", (kind,), ones) for kind in ("b32", "b64")},
    **{
        f"bitset{bit}_{kind}": Operation(kind, ("u32", kind), change, accumulates=True)
        for kind in ("b32", "b64")
        for bit, change in enumerate(
            [lambda a, b: b & ~left(np.ones_like(b), a), lambda a, b: b | left(np.ones_like(b), a)]
        )
    },
    "abs_i32": Operation("i32", ("i32",), np.abs),
}


def _set_scc(waves: Waves, condition: Array) -> None:
    waves.scalars[SCC, waves.rows] = condition


def _short(operand: Operand, signed: bool) -> Operand:
    """The 16-bit immediate of an instruction whose name has a k."""
    value = int(operand.value) & 0xFFFF
    return replace(operand, value=value - (value >> 15 << 16) if signed else value)


def _step(
    result: str,
    destination: Operand,
    sources: list[tuple[Operand, str]],
    function: Function,
    condition: Callable[..., Array] | None = None,
) -> Step:
    """`condition` gives SCC from the unrounded result and the sources."""
    readers, write = [typed(operand, kind) for operand, kind in sources], bits_writer(destination, result)

    def step(waves: Waves) -> None:
        values = [read(waves) for read in readers]
        value = function(*values)
        if condition:
            _set_scc(waves, condition(value, *values))
        write(waves, rounded(waves, value, result), None)

    return step


@family(r"s_(add|sub|addk|addc|subb|lshl[1-4]_add)(?:_co)?(_ci)?_([iu]32)")
def _with_carry(d: Decoding, stem: str, carry_in: str | None, kind: str) -> Step:
    """SCC is the carry or borrow of an unsigned form, and the overflow of a signed one."""
    if stem == "addk":
        destination, immediate = d.expect(2)
        a, b = destination, _short(immediate, True)
    else:
        destination, a, b = d.expect(3)
    sign, shift = -1 if stem.startswith("sub") else 1, int(stem[4]) if stem.startswith("lshl") else 0
    carried = [(_SCC, "u32")] if carry_in or stem in ("addc", "subb") else []
    limits = np.iinfo(numbers.DTYPES[kind])
    return _step(
        kind,
        destination,
        [(a, kind), (b, kind), *carried],
        lambda a, b, carry=0: (a.astype(np.int64) << shift) + sign * (b.astype(np.int64) + carry),
        lambda value, *_: (value < limits.min) | (value > limits.max),
    )


@family(r"s_(mov|mul|cmov)k_i32")
def _with_immediate(d: Decoding, stem: str) -> Step:
    destination, immediate = d.expect(2)
    functions: dict[str, Function] = {
        "mov": lambda old, new, scc: new,
        "mul": lambda old, new, scc: old * new,
        "cmov": lambda old, new, scc: np.where(scc, new, old),
    }
    sources = [(destination, "i32"), (_short(immediate, True), "i32"), (_SCC, "u32")]
    return _step("i32", destination, sources, functions[stem])


@family(r"s_(cselect|cmov)_(b32|b64)")
def _select(d: Decoding, stem: str, kind: str) -> Step:
    destination, a, b = d.expect(3) if stem == "cselect" else (*d.expect(2), d.operands[0])
    return _step(kind, destination, [(_SCC, "u32"), (a, kind), (b, kind)], np.where)


@family(rf"s_cmp(k?)_({'|'.join(COMPARISONS)})_([iu]32|u64|f16|f32)")
def _compare(d: Decoding, immediate: str, name: str, kind: str) -> Step:
    a, b = d.expect(2)
    read_a, read_b, test = typed(a, kind), typed(_short(b, kind == "i32") if immediate else b, kind), COMPARISONS[name]
    return lambda waves: _set_scc(waves, test(read_a(waves), read_b(waves)))


@family(r"s_bitcmp([01])_(b32|b64)")
def _test_bit(d: Decoding, bit: str, kind: str) -> Step:
    a, b = d.expect(2)
    value, position = typed(a, kind), typed(b, "u32")
    return lambda waves: _set_scc(waves, right(value(waves), position(waves)) & 1 == int(bit))


@family(r"s_(\w+)_(save|wr)exec_(b32|b64)")
def _change_exec(d: Decoding, stem: str, saves: str, kind: str) -> Step:
    if f"{stem}_{kind}" not in OPERATIONS:
        raise Unsupported(f"the opcode {d.name} is not modelled")
    destination, source = d.expect(2)
    mask = Operand("exec", "s", EXEC, numbers.bits_of(kind) // 32)
    read, read_mask, function = typed(source, kind), typed(mask, kind), OPERATIONS[f"{stem}_{kind}"].function
    write, write_mask = bits_writer(destination, kind), bits_writer(mask, kind)

    def step(waves: Waves) -> None:
        old = read_mask(waves).copy()
        new = function(read(waves), old)
        write_mask(waves, new, None)
        write(waves, old if saves == "save" else new, None)
        _set_scc(waves, new != 0)

    return step


@family(rf"(?:s|v_s)_({'|'.join(OPERATIONS | _SCALAR_ONLY)})")
def _arithmetic(d: Decoding, name: str) -> Step:
    operation = _SCALAR_ONLY.get(name) or OPERATIONS[name]
    destination, *sources = d.expect(1 + len(operation.sources) - operation.accumulates)
    condition: Callable[..., Array] | None = None
    if _SETS_SCC_IF_NONZERO.fullmatch(name):
        condition = lambda value, *_: value != 0  # noqa: E731
    elif re.fullmatch(r"(min|max)_[iu]32", name):
        test = np.less if name.startswith("min") else np.greater_equal
        condition = lambda value, a, b: test(a, b)  # noqa: E731
    pairs = list(zip([*sources, destination], operation.sources, strict=False))
    return _step(operation.result, destination, pairs, operation.function, condition)
