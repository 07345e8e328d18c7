"""The workgroup barrier, gfx1250's named barriers and its barriers in LDS. Each passes on what its waves know."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._errors import Violation
from .arrays import Array, first
from .lds import Lds
from .ordering import Clocks, Queue


class _Gate:
    """A wave's own flag that its barrier has completed, with the knowledge that came with it."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self.open = np.zeros(len(clocks.known), bool)
        self._delivered = np.zeros_like(clocks.known)

    def complete(self, waves: Array, knowledge: Array) -> None:
        self.open[waves] = True
        self._delivered[waves] = knowledge

    def enter(self, waves: Array) -> None:
        self.open[waves] = False
        self._clocks.known[waves] = np.maximum(self._clocks.known[waves], self._delivered[waves])


class WorkgroupBarrier(_Gate):
    def __init__(self, clocks: Clocks) -> None:
        super().__init__(clocks)
        self._signalled = np.zeros(len(clocks.known), bool)
        self._offered = np.zeros_like(clocks.known)

    def signal(self, waves: Array) -> None:
        if (again := self._signalled[waves] | self.open[waves]).any():
            raise Violation("barrier", "signals the barrier again without having waited", int(waves[first(again)]))
        per_group = self._clocks.waves_per_group
        self._signalled[waves] = True
        self._offered[waves] = self._clocks.known[waves]
        groups = np.flatnonzero(self._signalled.reshape(-1, per_group).all(axis=1))
        members = groups[:, None] * per_group + np.arange(per_group)
        self._signalled[members] = False
        self.complete(members, self._offered[members].max(axis=1, keepdims=True))

    def absent(self, wave: int) -> str:
        per_group = self._clocks.waves_per_group
        missing = np.flatnonzero(~self._signalled.reshape(-1, per_group)[wave // per_group])
        return f"a barrier that waves {missing.tolist()} of its workgroup never reach"


@dataclass
class _Meeting:
    members: int = 0
    arrived: int = 0
    gathered: Any = 0
    released: Any = 0


class NamedBarriers(_Gate):
    """A wave joins one barrier at a time, and may signal any."""

    def __init__(self, clocks: Clocks) -> None:
        super().__init__(clocks)
        self.joined = np.zeros(len(clocks.known), np.int64)
        self._meetings: defaultdict[tuple[int, int], _Meeting] = defaultdict(_Meeting)

    def initialise(self, waves: Array, names: Array, members: Array) -> None:
        for wave, name, count in zip(waves.tolist(), names.tolist(), members.tolist(), strict=True):
            self._meetings[wave // self._clocks.waves_per_group, name] = _Meeting(count)

    def signal(self, waves: Array, names: Array, members: Array) -> None:
        per_group = self._clocks.waves_per_group
        for wave, name, count in zip(waves.tolist(), names.tolist(), members.tolist(), strict=True):
            meeting = self._meetings[wave // per_group, name]
            meeting.members = count or meeting.members
            if not meeting.members:
                raise Violation("barrier", f"signals named barrier {name}, which has no member count", wave)
            meeting.arrived += 1
            meeting.gathered = np.maximum(meeting.gathered, self._clocks.known[wave])
            if meeting.arrived >= meeting.members:
                start = wave - wave % per_group
                self.complete(start + np.flatnonzero(self.joined[start : start + per_group] == name), meeting.gathered)
                meeting.arrived, meeting.gathered = 0, 0

    def absent(self, wave: int) -> str:
        name = int(self.joined[wave])
        meeting = self._meetings[wave // self._clocks.waves_per_group, name]
        return f"named barrier {name}, which only {meeting.arrived} of its {meeting.members} waves reach"


class LdsBarriers:
    """A 64-bit cell: arrivals still pending in bits 28:0, the phase in 31:29, and the count to reload in 47:32.

    Waves wait by polling the phase with ordinary reads.
    """

    _PENDING = (1 << 29) - 1

    def __init__(self, clocks: Clocks, lds: Lds) -> None:
        self._clocks, self._lds = clocks, lds
        self.cells: defaultdict[int, _Meeting] = defaultdict(_Meeting)

    def arrive(self, waves: Array, addresses: Array, counts: Array, after: Queue) -> Array:
        """The arrival follows every operation that the wave has issued to `after`. Returns the cells as they were."""
        positions = self._lds.locate("arrives at", waves, addresses, 8)
        offers = self._clocks.known[waves]
        offers[np.arange(len(waves)), self._clocks.agent(waves, after)] = self._clocks.issued[after, waves]
        states: dict[int, int] = {}
        before, previous = [], None
        for row, (wave, at, count) in enumerate(zip(waves.tolist(), positions.tolist(), counts.tolist(), strict=True)):
            if at not in states:
                states[at] = int.from_bytes(self._lds.bytes[at : at + 8].tobytes(), "little")
            state, cell = states[at], self.cells[at]
            if state >> 48 or addresses[row] % 8:
                raise Violation("barrier", f"arrives at LDS byte {addresses[row]}, where no barrier was set up", wave)
            before.append(state)
            if (wave, at) != previous:
                cell.gathered, previous = np.maximum(cell.gathered, offers[row]), (wave, at)
            low = (state - count) & 0xFFFFFFFF
            if count > state & self._PENDING:
                low, cell.released = low & ~self._PENDING | state >> 32, cell.gathered
            states[at] = state >> 32 << 32 | low
        for at, state in states.items():
            self._lds.bytes[at : at + 8] = np.frombuffer(state.to_bytes(8, "little"), np.uint8)
        return np.array(before, np.uint64)

    def poll(self, waves: Array, addresses: Array) -> None:
        positions = self._lds.locate("reads", waves, addresses, 4)
        polled = np.isin(positions, list(self.cells))
        for wave, at in set(zip(waves[polled].tolist(), positions[polled].tolist(), strict=True)):
            self._clocks.known[wave] = np.maximum(self._clocks.known[wave], self.cells[at].released)
