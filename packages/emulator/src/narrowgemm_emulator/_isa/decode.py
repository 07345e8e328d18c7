"""Turns a kernel's statements into steps, and refuses what is not modelled before anything runs."""

import re
from collections.abc import Mapping
from functools import cache, lru_cache

from .._assembly import Kernel
from .._errors import Unsupported
from .._machine.program import Instruction, Program, Step
from .._machine.state import Waves
from .._targets import Target
from . import control, lanes, local, matrix, memory, narrow, packed, scalar, tensor, vector  # noqa: F401
from .operands import FAMILIES, Builder, Decoding
from .vector import Computation

# The first pattern that matches the start of an opcode gives its class.
CATEGORIES = {
    "matrix": r"v_(mfma|wmma)",
    "barrier": r"s_barrier",
    "wait": r"s_wait|s_delay_alu|s_sleep|[sv]_nop",
    "branch": r"s_c?branch|s_endpgm",
    "lds": r"ds_",
    "memory": r"(buffer|global|flat|scratch|tensor|s_load)_",
    "vector": r"v_",
    "scalar": r"s_",
}


@cache
def _builder(name: str) -> tuple[Builder, tuple[str | None, ...]]:
    for pattern, builder in FAMILIES:
        if found := pattern.fullmatch(name):
            return builder, found.groups()
    raise Unsupported(f"the opcode {name} is not modelled")


@cache
def _category(name: str) -> str:
    return next(category for category, pattern in CATEGORIES.items() if re.match(pattern, name))


def _build(d: Decoding) -> Step:
    builder, groups = _builder(d.name)
    step = builder(d, *groups)
    d.finish()
    return step


def _dual(x: Step, y: Step) -> Step:
    if not isinstance(x, Computation) or not isinstance(y, Computation):
        raise Unsupported("this pair is not modelled as a dual instruction")

    def step(waves: Waves) -> None:
        for_y = y.compute(waves).copy()
        x(waves)
        y.commit(waves, for_y)

    return step


def _instruction(text: str, target: Target, labels: Mapping[str, int]) -> tuple[Instruction, int]:
    """Also gives the number of vector registers that it needs."""
    halves = [Decoding(half.replace("v_dual_", "v_"), target, labels) for half in text.split(" :: ")]
    steps, d = [_build(half) for half in halves], halves[0]
    operands = [operand for half in halves for operand in half.operands]
    uses: dict[str, int] = {}
    for operand in operands[1:] if d.filled and not d.reads_filled else operands:
        uses |= {register: uses.get(register, 0) | mask for register, mask in operand.registers.items()}
    opcode = " :: ".join(half.name.replace("v_", "v_dual_", 1) for half in halves) if len(halves) > 1 else d.name
    step = _dual(*steps) if len(steps) > 1 else steps[0]
    registers = max((operand.index + operand.count for operand in operands if operand.file == "v"), default=1)
    return Instruction(
        opcode, _category(d.name), step, uses, d.filled.registers if d.filled else {}, d.queue
    ), registers


@lru_cache(maxsize=32)
def decode(kernel: Kernel, target: Target) -> Program:
    decoded: dict[str, tuple[Instruction, int]] = {}
    refusals: dict[str, str] = {}
    for text, line, _ in kernel.statements:
        if text not in decoded:
            try:
                decoded[text] = _instruction(text, target, kernel.labels)
            except Unsupported as refusal:
                refusals.setdefault(str(refusal), f"\n  {refusal}: {text}  (assembly line {line})")
    if refusals:
        raise Unsupported(f"{kernel.name} cannot be emulated for {target.name}:{''.join(refusals.values())}")
    if not decoded:
        raise ValueError(f"{kernel.name} has no instructions")
    instructions = tuple(decoded[statement.text][0] for statement in kernel.statements)
    return Program(instructions, max(registers for _, registers in decoded.values()))
