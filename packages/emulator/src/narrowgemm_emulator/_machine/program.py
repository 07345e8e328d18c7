"""A decoded instruction, and what it can ask of the scheduler."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from .arrays import Array
from .ordering import Queue
from .state import Waves


class Jump(NamedTuple):
    """`taken` has one flag per wave, or is None for all of them."""

    to: int
    taken: Array | None = None


class Pause(Enum):
    END = auto()
    SLEEP = auto()
    BARRIER = auto()
    NAMED_BARRIER = auto()


Step = Callable[[Waves], Jump | Pause | None]


@dataclass(frozen=True, slots=True)
class Instruction:
    """`uses` are the registers that it reads or computes, and `fills` those that it loads through `queue`."""

    opcode: str
    category: str
    step: Step
    uses: Mapping[str, int]
    fills: Mapping[str, int]
    queue: Queue | None


@dataclass(frozen=True)
class Program:
    instructions: tuple[Instruction, ...]
    vector_registers: int
