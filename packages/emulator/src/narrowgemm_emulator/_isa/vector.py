"""The vector unit's lane-by-lane instructions."""

import re
from collections.abc import Callable

import numpy as np

from .._errors import Unsupported
from .._machine.arrays import Array
from .._machine.program import Step
from .._machine.state import EXEC, Waves
from . import numbers
from .operands import Decoding, Reader, family, lane_mask, mask_writer, rounded
from .operations import COMPARISONS, OPERATIONS, Function, Operation, byte_dot, ones, truth_table
from .selectors import Selectors
from .syntax import Operand


class Computation:
    """A step in two parts, since a dual instruction reads for both of its halves before it writes for either."""

    def __init__(self, compute: Reader, commit: Callable[[Waves, Array], None]) -> None:
        self.compute, self.commit = compute, commit

    def __call__(self, waves: Waves) -> None:
        self.commit(waves, self.compute(waves))


def with_output_modifiers(d: Decoding, function: Function, kind: str) -> Function:
    """Floats may be scaled, and clamped to [0, 1]. Integers may saturate."""
    if numbers.is_float(kind):
        factor = d.number("mul", 1) / d.number("div", 1)
        if factor != 1:
            raise Unsupported("an output multiplier is not modelled, as the GPU ignores it in IEEE mode")
        if d.flag("clamp"):
            return lambda *values: np.nan_to_num(np.clip(function(*values), 0, 1)) + 0
    elif re.fullmatch(r"v_(pk_)?(add|sub|subrev|mad)(_nc)?_[iu](16|32)", d.name) and d.flag("clamp"):
        limits = np.iinfo(numbers.DTYPES[kind])
        return lambda *values: np.clip(function(*(value.astype(float) for value in values)), limits.min, limits.max)
    return function


def compute(d: Decoding, operation: Operation, operands: list[Operand], *extra: Reader) -> Computation:
    """`extra` readers follow the operands among the function's arguments."""
    destination, *sources = operands
    selectors, kind = Selectors(d), operation.result
    readers = selectors.sources(sources + [destination] * operation.accumulates, operation.sources) + list(extra)
    write = selectors.writer(destination, kind, len(sources) == 3 or d.name in ("v_add_i16", "v_sub_i16"))
    function = with_output_modifiers(d, operation.function, kind)
    return Computation(
        lambda waves: rounded(waves, function(*[read(waves) for read in readers]), kind),
        lambda waves, bits: write(waves, bits, selectors.lanes(waves)),
    )


@family(rf"v_({'|'.join(OPERATIONS)})")
def _arithmetic(d: Decoding, name: str) -> Step:
    operation = OPERATIONS[name]
    return compute(d, operation, d.expect(1 + len(operation.sources) - operation.accumulates))


@family(r"v_bitop([23])_(b16|b32)")
def _truth_table(d: Decoding, count: str, kind: str) -> Step:
    operands = d.expect(1 + int(count)) + [Operand("0", "constant")] * (count == "2")
    return compute(d, Operation(kind, (kind,) * 3, truth_table(d.number("bitop3"))), operands)


@family(r"v_dot4_i32_iu8")
def _dot_of_bytes(d: Decoding) -> Step:
    """neg_lo marks the signed operands."""
    kinds = ["i8" if signed else "u8" for signed in d.bits("neg_lo")]
    return compute(d, Operation("i32", ("b32", "b32", "i32"), byte_dot(*kinds[:2])), d.expect(4))


@family(r"v_cndmask_(b16|b32)")
def _select(d: Decoding, kind: str) -> Step:
    operands = d.expect(3, 4)[:3]
    operation = Operation(kind, (kind, kind), lambda a, b, chosen: np.where(chosen, b, a))
    return compute(d, operation, operands, lane_mask(d.mask_operand(3), d.target))


@family(r"v_mbcnt_(lo|hi)_u32_b32")
def _count_lanes_below(d: Decoding, half: str) -> Step:
    below = ((1 << np.clip(np.arange(d.target.lanes) - 32 * (half == "hi"), 0, 32)) - 1).astype(np.uint32)
    return compute(d, Operation("u32", ("b32", "u32"), lambda mask, base: ones(mask & below) + base), d.expect(3))


def _with_mask_result(d: Decoding, operation: Operation, flags: Function, count: int, *extra: Reader) -> Step:
    """The second operand receives `flags` of the same sources."""
    destination, mask, *sources = d.operands[: 2 + count]
    selectors = Selectors(d)
    readers = selectors.sources(sources, operation.sources) + list(extra)
    write, write_mask = selectors.writer(destination, operation.result), mask_writer(mask, d.target)

    def step(waves: Waves) -> None:
        values = [read(waves) for read in readers]
        result, flagged = operation.function(*values), flags(*values)
        write(waves, numbers.encode(result, operation.result), selectors.lanes(waves))
        write_mask(waves, flagged)

    return step


@family(r"v_(add|sub|subrev|addc|subb|subbrev)_co(_ci)?_u32")
def _with_carry(d: Decoding, stem: str, carry_in: str | None) -> Step:
    carried = bool(carry_in) or stem in ("addc", "subb", "subbrev")
    d.expect(4 + carried)

    def total(a: Array, b: Array, carry: Array | int = 0) -> Array:
        a, b = (b, a) if stem.endswith("rev") else (a, b)
        wide = a.astype(np.int64)
        return np.asarray(wide + b + carry if stem.startswith("add") else wide - b - carry)

    extra = [lane_mask(d.operands[4], d.target)] if carried else []
    return _with_mask_result(d, Operation("u32", ("u32", "u32"), total), lambda *v: total(*v) >> 32 != 0, 2, *extra)


@family(r"v_mad(?:_co)?_([iu])64_[iu]32")
def _wide_multiply_add(d: Decoding, sign: str) -> Step:
    """The flag is bit 64 of the exact result."""
    d.expect(5)
    operation = OPERATIONS[f"mad_nc_{sign}64_{sign}32"]

    def top_bit(a: Array, b: Array, c: Array) -> Array:
        total = operation.function(a, b, c)
        return np.asarray(total < c if sign == "u" else np.where((total - c < 0) == (c < 0), c < 0, total < 0))

    return _with_mask_result(d, operation, top_bit, 3)


@family(r"v_div_scale_(f32|f64)")
def _division_scale(d: Decoding, kind: str) -> Step:
    """Scales a division's operands so that its refinement meets no denormal, and flags a quotient left scaled."""
    d.expect(5)
    info = np.finfo(numbers.DTYPES[kind])
    shift, too_far = (64, 96) if kind == "f32" else (128, 768)

    def shifts(denominator: Array, numerator: Array) -> tuple[Array, Array]:
        top, bottom = (np.maximum(np.frexp(value)[1], info.minexp) for value in (numerator, denominator))
        huge, tiny_quotient = np.abs(denominator) > 1 / info.tiny, np.abs(numerator / denominator) < info.tiny
        cases = [top - bottom >= too_far, np.abs(denominator) < info.tiny, huge & tiny_quotient, huge, tiny_quotient]
        cases.append(top - info.minexp <= info.nmant)
        return np.select(cases, [1, 1, -1, -1, 0, 1]), np.select(cases, [0, 1, 0, -1, 1, 1])

    def scaled(value: Array, denominator: Array, numerator: Array) -> Array:
        result = np.ldexp(value, shift * np.where(value == denominator, *shifts(denominator, numerator)))
        return np.where((denominator == 0) | (numerator == 0), np.nan, result)

    return _with_mask_result(d, Operation(kind, (kind,) * 3, scaled), lambda _, *v: np.not_equal(*shifts(*v)), 3)


@family(r"v_div_fmas_(f32|f64)")
def _division_step(d: Decoding, kind: str) -> Step:
    shift = 64 if kind == "f32" else 128

    def unscaled(a: Array, b: Array, c: Array, flagged: Array) -> Array:
        return numbers.fma(a, b, c, flagged * np.where(np.abs(c) >= 2, shift, -shift))

    return compute(d, Operation(kind, (kind,) * 3, unscaled), d.expect(4), lane_mask(d.mask_operand(4), d.target))


def _in_class(kind: str) -> Function:
    """Bit 0 is a signalling NaN and bit 1 a quiet one; bits 2 to 9 go from negative to positive infinity."""
    fraction, size = np.finfo(numbers.DTYPES[kind]).nmant, numbers.bits_of(kind)
    infinity = (1 << size - 1) - (1 << fraction)

    def test(bits: Array, classes: Array) -> Array:
        magnitude = (bits << 1 >> 1).astype(np.int64)
        rank = np.searchsorted([1, 1 << fraction, infinity], magnitude, "right")
        number = np.where(bits >> size - 1, 5 - rank, 6 + rank)
        return np.asarray(classes >> np.where(magnitude > infinity, magnitude >> fraction - 1 & 1, number) & 1 != 0)

    return test


@family(rf"v_cmp(x?)_(class|{'|'.join(COMPARISONS)})_([iuf](?:16|32|64))")
def _compare(d: Decoding, to_exec: str, name: str, kind: str) -> Step:
    *destinations, a, b = d.expect(2 if to_exec and not d.target.gfx950 else 3)
    if d.dpp:
        raise Unsupported("a comparison under DPP is not modelled")
    if name == "class":
        size = numbers.bits_of(kind)
        test, kinds = _in_class(kind), (f"b{size}", f"u{min(size, 32)}")
    else:
        test, kinds = COMPARISONS[name], (kind, kind)
    read_a, read_b = Selectors(d).sources([a, b], kinds)
    destinations += [Operand("exec", "s", EXEC, d.target.lanes // 32)] * bool(to_exec)
    writers = [mask_writer(destination, d.target) for destination in destinations]

    def step(waves: Waves) -> None:
        result = test(read_a(waves), read_b(waves))
        for write in writers:
            write(waves, result)

    return step
