"""Vector instructions on two values a lane, and those that mix 16-bit and 32-bit floats."""

from dataclasses import replace

import numpy as np

from .._errors import Unsupported
from .._machine.program import Step
from .._machine.state import Waves
from . import numbers
from .operands import Decoding, Reader, bits_writer, family, field_writer, raw, rounded, typed, words_writer
from .operations import OPERATIONS
from .selectors import Selectors
from .syntax import Operand
from .vector import with_output_modifiers


def _element(d: Decoding, operand: Operand, kind: str, high: int, negated: int = 0) -> Reader:
    if negated and not numbers.is_float(kind):
        raise Unsupported(f"negating an integer operand of {d.name} is not modelled")
    operand = replace(operand, neg=bool(negated))
    if numbers.bits_of(kind) == 16:
        if high and kind == "f16" and isinstance(operand.value, float):  # an inline constant has an empty high half
            operand = replace(operand, value=0)
        return typed(operand, kind, raw(operand, kind, high))
    if operand.file == "constant":
        if high and operand.value != 0 and d.target.gfx950:
            raise Unsupported(f"the high half of the constant {operand.text} is not modelled")
        return typed(operand, kind)
    high = high and (operand.file == "v" or d.target.gfx950)  # gfx1250 reads one SGPR for both elements
    return typed(replace(operand, index=operand.index + high, count=1), kind)


def _refuse_split_constants(kind: str, read_in_both_halves: list[Operand]) -> None:
    if kind == "bf16" and any(isinstance(operand.value, float) for operand in read_in_both_halves):
        raise Unsupported("public sources disagree on which half of a pair an inline bfloat16 constant fills")


@family(r"v_pk_(\w+_(?:[biuf]16|bf16|f32))")
def _pairwise(d: Decoding, name: str) -> Step:
    if name not in OPERATIONS:
        raise Unsupported(f"the opcode {d.name} is not modelled")
    operation = OPERATIONS[name]
    destination, *sources = d.expect(1 + len(operation.sources) - operation.accumulates)
    sources += [destination] * operation.accumulates
    kind, function = operation.result, with_output_modifiers(d, operation.function, operation.result)
    for_low, for_high = d.bits("op_sel"), d.bits("op_sel_hi", 1)
    _refuse_split_constants(kind, [source for n, source in enumerate(sources) if for_low[n] != for_high[n]])
    halves = [
        [_element(d, *source) for source in zip(sources, operation.sources, chosen, negated, strict=False)]
        for chosen, negated in ((for_low, d.bits("neg_lo")), (for_high, d.bits("neg_hi")))
    ]
    narrow = numbers.bits_of(kind) == 16
    write = words_writer(destination, 1 if narrow else 2)

    def step(waves: Waves) -> None:
        low, high = (rounded(waves, function(*[read(waves) for read in readers]), kind) for readers in halves)
        write(waves, (low | high << 16)[None] if narrow else np.stack(np.broadcast_arrays(low, high)), waves.active)

    return step


@family(r"v_pk_mov_b32")
def _move_pair(d: Decoding) -> Step:
    destination, *sources = d.expect(3)
    d.ignore("op_sel_hi")
    readers = [_element(d, source, "b32", high) for source, high in zip(sources, d.bits("op_sel"), strict=False)]
    write = words_writer(destination, 2)
    return lambda waves: write(waves, np.stack(np.broadcast_arrays(*(read(waves) for read in readers))), waves.active)


@family(r"v_cvt_pk_(f16|bf16)_f32")
def _round_pair(d: Decoding, kind: str) -> Step:
    destination, *sources = d.expect(3)
    selectors = Selectors(d)
    (low, high), write = selectors.sources(sources, ("f32", "f32")), selectors.writer(destination, "b32")
    return lambda waves: write(
        waves, rounded(waves, low(waves), kind) | rounded(waves, high(waves), kind) << 16, selectors.lanes(waves)
    )


@family(r"v_fma_mix(?:_f32(?:_(bf16))?|(lo|hi)_(f16|bf16))")
def _mixed_fma(d: Decoding, brain: str | None, half: str | None, result: str | None) -> Step:
    """op_sel_hi marks the 16-bit sources, and op_sel picks their halves."""
    destination, *sources = d.expect(4)
    narrow, kind = brain or result or "f16", result or "f32"
    readers = [
        typed(source, narrow, raw(source, narrow, high)) if short else typed(source, "f32")
        for source, short, high in zip(sources, d.bits("op_sel_hi"), d.bits("op_sel"), strict=False)
    ]
    function = with_output_modifiers(d, numbers.fma, kind)
    write = field_writer(destination, 16 * (half == "hi"), 16) if half else bits_writer(destination, kind)
    return lambda waves: write(waves, rounded(waves, function(*[read(waves) for read in readers]), kind), waves.active)


@family(r"v_dot2(c?)_f32_(f16|bf16)")
def _dot_of_pairs(d: Decoding, accumulates: str, kind: str) -> Step:
    destination, a, b, c = [*d.expect(3), d.operands[0]] if accumulates else d.expect(4)
    _refuse_split_constants(kind, [a, b])
    pairs = [(_element(d, a, kind, high), _element(d, b, kind, high)) for high in (0, 1)]
    addend, write = typed(c, "f32"), bits_writer(destination, "f32")

    def step(waves: Waves) -> None:
        total = addend(waves) + sum(x(waves).astype(np.float64) * y(waves) for x, y in pairs)
        write(waves, numbers.encode(total, "f32"), waves.active)

    return step
