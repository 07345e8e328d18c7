"""What a kernel's assembly text says about its registers and its main loop.

The main loop is the shortest backward branch that holds the most matrix work.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

_MATRIX_SHAPE = re.compile(r"v_(?:mfma|wmma)\w*?_(\d+)x(\d+)x(\d+)")
_FULL_DRAIN = re.compile(r"vmcnt\(0\)|s_wait_(?:tensor|async|load)cnt 0x0\b")

Instructions = tuple[str, ...]


def _opcode(instruction: str) -> str:
    return instruction.split()[0]


def _operations(instruction: str) -> int:
    """Multiplications and additions of a matrix instruction; 0 for any other."""
    shape = _MATRIX_SHAPE.match(instruction)
    return 2 * math.prod(map(int, shape.groups())) if shape else 0


@dataclass(frozen=True)
class Counts:
    """`spills` counts vector registers. `loops` holds the body of every backward branch, without comments."""

    vgprs: int
    spills: int
    scalar_spills: int
    instructions: int
    loops: tuple[Instructions, ...]

    @property
    def main_loop(self) -> Instructions:
        """Empty if no loop holds a matrix instruction."""
        working = [body for body in self.loops if any(map(_operations, body))]
        return max(working, key=lambda body: (sum(map(_operations, body)), -len(body)), default=())

    @property
    def mflop(self) -> float:
        """Millions of operations that one wave does in one trip round the main loop."""
        return sum(map(_operations, self.main_loop)) / 1e6

    @property
    def matrix_instructions(self) -> int:
        return sum(1 for instruction in self.main_loop if _operations(instruction))

    @property
    def matrix_opcodes(self) -> set[str]:
        return {_opcode(instruction) for instruction in self.main_loop if _operations(instruction)}

    @property
    def other_per_mflop(self) -> float:
        return (len(self.main_loop) - self.matrix_instructions) / self.mflop

    @property
    def vector_instructions(self) -> int:
        """In the main loop, besides the matrix instructions."""
        return len(self.opcodes("v_")) - self.matrix_instructions

    @property
    def full_drains(self) -> int:
        """Waits in the main loop that leave no global load in flight."""
        return sum(1 for instruction in self.main_loop if _FULL_DRAIN.search(instruction))

    def opcodes(self, *prefixes: str) -> list[str]:
        """The main loop's opcodes that start with one of `prefixes`, in order."""
        return [_opcode(instruction) for instruction in self.main_loop if instruction.startswith(prefixes)]


def _loops(assembly: str) -> Iterator[Instructions]:
    instructions: list[str] = []
    starts: dict[str, int] = {}
    for line in assembly.partition(".amdhsa_kernel")[0].splitlines():
        statement = line.partition(";")[0].strip()
        if statement.endswith(":"):
            starts[statement.removesuffix(":")] = len(instructions)
        elif statement and not statement.startswith("."):
            instructions.append(statement)
            destination = statement.split()[-1]
            if statement.startswith(("s_branch", "s_cbranch")) and destination in starts:
                yield tuple(instructions[starts[destination] :])


def count(assembly: str) -> Counts:
    """The counts of the first kernel in a compiler's assembly text."""
    names = "vgpr_count", "vgpr_spill_count", "sgpr_spill_count"
    vgprs, spills, scalar_spills = (int(re.findall(rf"\.{name}:\s+(\d+)", assembly)[0]) for name in names)
    instructions = len(re.findall(r"^\s+[a-z]\w*_\w+", assembly.partition(".amdhsa_kernel")[0], re.MULTILINE))
    return Counts(vgprs, spills, scalar_spills, instructions, tuple(_loops(assembly)))
