"""Splits an instruction into its opcode, operands and modifiers."""

import re
from dataclasses import dataclass, replace

from .._errors import Unsupported
from .._machine.state import EXEC, M0, SCC, TTMP, VCC

ACCUMULATORS = 256  # where gfx950's a0 sits in the vector file
_FILES = {"v": ("v", 0), "a": ("v", ACCUMULATORS), "s": ("s", 0), "ttmp": ("s", TTMP)}
_SPECIAL = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
    "m0": (M0, 1),
    "src_scc": (SCC, 1),
}
_TOKEN = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^()]*(?:\([^()]*\))?\))+|,")
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+)(?::(\d+))?\])(?:\.([lh]))?")
_WRAPPED = re.compile(r"(neg|abs|sext|lit|lit64)\((.*)\)")


@dataclass(frozen=True)
class Operand:
    """`file` is "v", "s", "constant", or "word" for anything else, such as `off`, `null` or a label."""

    text: str
    file: str
    index: int = 0
    count: int = 1
    half: int | None = None
    value: float = 0
    neg: bool = False
    abs: bool = False
    sext: bool = False

    @property
    def registers(self) -> dict[str, int]:
        """Each register's name, with a mask of the halves that the operand covers."""
        if self.file not in ("v", "s"):
            return {}
        accumulator = self.text.startswith("a")
        letter, begin = ("a", self.index - ACCUMULATORS) if accumulator else (self.file, self.index)
        return {f"{letter}{begin + offset}": 3 if self.half is None else 1 << self.half for offset in range(self.count)}


def parse_operand(text: str) -> Operand:
    if register := _REGISTER.fullmatch(text):
        (file, base), begin = _FILES[register[1]], int(register[2] or register[3])
        count, half = int(register[4] or begin) - begin + 1, "lh".index(register[5]) if register[5] else None
        if count < 1 or base + begin + count > {"s": VCC, "ttmp": M0, "v": 1024, "a": 512}[register[1]]:
            raise Unsupported(f"there is no register {text}")
        return Operand(text, file, base + begin, count, half)
    if text in _SPECIAL:
        return Operand(text, "s", *_SPECIAL[text])
    if re.fullmatch(r"-?(0x[0-9a-fA-F]+|0|[1-9]\d*)", text):
        return Operand(text, "constant", value=int(text, 0))
    if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text):
        return Operand(text, "constant", value=float(text))
    if text.startswith("-"):
        return replace(parse_operand(text[1:]), neg=True)
    if text.startswith("|"):
        return replace(parse_operand(text[1:-1]), abs=True)
    if wrapped := _WRAPPED.fullmatch(text):
        inner, wrapper = parse_operand(wrapped[2]), wrapped[1]
        return replace(inner, neg=wrapper == "neg", abs=inner.abs or wrapper == "abs", sext=wrapper == "sext")
    return Operand(text, "word")


def split(text: str) -> tuple[str, list[Operand], dict[str, str]]:
    """Commas join operands, and whatever follows the last one is a modifier: `name`, `name:value` or `name(value)`."""
    opcode, _, rest = text.partition(" ")
    operands: list[Operand] = []
    modifiers: dict[str, str] = {}
    expecting = True
    for token in _TOKEN.findall(rest):
        if token == ",":
            expecting = True
        elif expecting and not re.match(r"\w+:|(vm|lgkm|exp)cnt\(|sc[01]$|nt$", token):
            operands.append(parse_operand(token))
            expecting = False
        else:
            name, *value = re.split(r"[:(]", token, maxsplit=1)
            modifiers[name], expecting = "".join(value), False
    return opcode, operands, modifiers
