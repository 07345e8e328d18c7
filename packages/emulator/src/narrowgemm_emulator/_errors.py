"""What the emulator raises."""

from dataclasses import dataclass, fields
from typing import Any, Literal

Kind = Literal[
    "out-of-bounds",
    "read-only",
    "not-waited",
    "lds-race",
    "lds-overrun",
    "global-race",
    "barrier",
    "runaway",
    "trap",
    "unsettled",
]


@dataclass(eq=False)
class Fault(Exception):
    """The kernel did something that is wrong on a GPU, or whose result no public source settles.

    `byte_range` counts from the first element of `argument`, or from the start of LDS. `line` is a line of the
    assembly, and `source` is "file:line" in the kernel's source.
    """

    kind: Kind
    detail: str
    kernel: str
    workgroup: tuple[int, int, int]
    wave: int
    instruction: str
    line: int
    source: str | None
    argument: str | None
    byte_range: range | None

    def __str__(self) -> str:
        lines = [
            f"{self.kind}: {self.detail}",
            f"  in {self.kernel}, workgroup {self.workgroup}, wave {self.wave}",
            f"  at {self.instruction}  (assembly line {self.line})",
        ]
        return "\n".join(lines + ([f"  from {self.source}"] if self.source else []))

    def __reduce__(self) -> tuple[Any, ...]:
        return Fault, tuple(getattr(self, field.name) for field in fields(self))


class Unsupported(Exception):
    """The kernel uses an opcode, modifier or mode that the emulator does not model. The kernel may be right."""


class CompileError(Exception):
    """The compiler ran past its time limit, crashed or printed an error."""


@dataclass(eq=False)
class Violation(Exception):
    """A fault as the check that found it sees it. `wave` counts through the batch."""

    kind: Kind
    detail: str
    wave: int
    argument: str | None = None
    byte_range: range | None = None
