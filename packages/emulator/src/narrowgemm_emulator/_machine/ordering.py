"""What each wave knows to have finished.

A memory instruction takes a ticket from one of its wave's queues, and takes effect at once. Safety is judged by
tickets alone: a wave may rely on an operation only after a wait covered it, and on another wave's only after a
barrier passed that knowledge on. These are vector clocks, so a race is found whichever wave the emulator ran first.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from .._errors import Violation
from .arrays import Array, first


class Queue(IntEnum):
    """Operations of one queue finish in order, except scalar loads."""

    LDS = 0
    LOAD = 1
    STORE = 2
    SCALAR = 3
    ASYNC_LOAD = 4
    ASYNC_STORE = 5
    TENSOR = 6


QUEUES = 8
# An instruction that would overflow vmcnt or lgkmcnt stalls until an earlier one ends, and LLVM relies on that.
GFX950_CAPACITIES = {Queue.LOAD: 63, Queue.LDS: 15}


class Clocks:
    """`known[wave, agent]` is the last finished ticket of an agent: one queue of one wave of the same workgroup."""

    def __init__(self, groups: int, waves_per_group: int, capacities: Mapping[Queue, int]) -> None:
        self.waves_per_group, self._capacities = waves_per_group, capacities
        self.issued = np.zeros((QUEUES, groups * waves_per_group), np.uint32)
        self.known = np.zeros((groups * waves_per_group, waves_per_group * QUEUES), np.uint32)
        self._first_agent = np.arange(groups * waves_per_group) % waves_per_group * QUEUES

    def agent(self, waves: Array, queue: Queue) -> Array:
        agents: Array = self._first_agent[waves] + int(queue)
        return agents

    def issue(self, waves: Array, queue: Queue) -> None:
        self.issued[queue, waves] += 1
        if queue in self._capacities:
            self.wait(waves, queue, self._capacities[queue])

    def wait(self, waves: Array, queue: Queue, outstanding: int) -> None:
        if queue == Queue.SCALAR and outstanding:
            return
        agents = self.agent(waves, queue)
        finished = self.issued[queue, waves].astype(np.int64) - outstanding
        self.known[waves, agents] = np.maximum(self.known[waves, agents], finished)


@dataclass(eq=False)
class _Load:
    queue: Queue
    waves: Array
    tickets: Array
    halves: int
    line: int
    finished: bool = False


class Scoreboard:
    """Registers that a load may not have filled yet. A register maps to a mask of its two 16-bit halves."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self.pending: dict[str, list[_Load]] = {}

    def expect(self, waves: Array, queue: Queue, registers: Mapping[str, int], line: int) -> None:
        load = _Load(queue, waves, self._clocks.issued[queue, waves], max(registers.values(), default=0), line)
        for register in registers:
            # A later ticket of the same queue and waves covers an earlier one.
            others = [
                earlier
                for earlier in self.pending.get(register, ())
                if (earlier.queue, earlier.halves) != (queue, load.halves) or earlier.waves is not waves
            ]
            self.pending[register] = [*others, load]

    def check(self, waves: Array, registers: Mapping[str, int], behind: Queue | None = None) -> None:
        """`behind` is the queue of a load that overwrites the registers, and so lands after that queue's others."""
        for register in [register for register in registers if register in self.pending]:
            for load in self.pending[register]:
                if load.finished:
                    continue
                late = load.tickets > self._clocks.known[load.waves, self._clocks.agent(load.waves, load.queue)]
                load.finished = not late.any()
                if load.finished or load.queue == behind or not load.halves & registers[register]:
                    continue
                if (early := np.isin(waves, load.waves[late])).any():
                    detail = f"uses {register} before a wait covers its load at assembly line {load.line}"
                    raise Violation("not-waited", detail, int(waves[first(early)]))
            self.pending[register] = [load for load in self.pending[register] if not load.finished]
            if not self.pending[register]:
                del self.pending[register]
