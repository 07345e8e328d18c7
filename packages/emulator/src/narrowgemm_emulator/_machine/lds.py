"""The local data share of each workgroup in a batch, with its overrun and race checks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._errors import Kind, Violation
from .arrays import Array, first, gather, rounds, scatter
from .ordering import QUEUES, Clocks, Queue

_AGENT_BITS = 8
_AGENT_MASK = (1 << _AGENT_BITS) - 1
_OPERATIONS = {
    Queue.LDS: "LDS instruction",
    Queue.LOAD: "load to LDS",
    Queue.ASYNC_LOAD: "asynchronous load",
    Queue.ASYNC_STORE: "asynchronous store",
    Queue.TENSOR: "tensor transfer",
}


@dataclass
class _Visits:
    """The last ticket with which each wave read, or atomically updated, each byte; and its last such ticket of all."""

    tickets: Array
    latest: Array


class Lds:
    """Accesses come as flat arrays of waves and addresses, and belong to each wave's latest ticket of `queue`."""

    def __init__(self, groups: int, size: int, clocks: Clocks) -> None:
        self.size, self._groups, self._clocks = size, groups, clocks
        self.bytes = np.full(groups * size, 0xFF, np.uint8)  # NaN in every float format
        self._writes = np.zeros(groups * size, np.uint32)  # the last write's ticket and agent
        self._visits: dict[tuple[str, Queue], _Visits] = {}
        self.bytes_read = self.bytes_written = 0

    def read(self, waves: Array, addresses: Array, size: int, queue: Queue) -> Array:
        at = self.locate("reads", waves, addresses, size)
        self._check_writes("reads", waves, at, size, queue)
        self._check_visits("reads", waves, at, size, queue)
        self._visit("reads", waves, at, size, queue)
        self.bytes_read += len(at) * size
        return gather(self.bytes, at, size)

    def write(self, waves: Array, addresses: Array, data: Array, queue: Queue) -> None:
        """Waves that write the same values do not race: compilers have every holder of a broadcast value store it."""
        size = data.shape[1]
        at = self.locate("writes", waves, addresses, size)
        self._check_writes("writes", waves, at, size, queue, data)
        self._check_visits("writes", waves, at, size, queue)
        stamps = (self._clocks.issued[queue, waves] << _AGENT_BITS | self._clocks.agent(waves, queue)).astype(np.uint32)
        scatter(self.bytes, at, data)
        scatter(self._writes, at, stamps[:, None].repeat(size, axis=1))
        lost = _differing(gather(self.bytes, at, size), data)
        if lost.any():
            winners = gather(self._writes, at, size)
            if (lost := lost & (winners != stamps[:, None])).any():
                row = first(lost)
                raise self._race(
                    "writes", waves[row], at[row], size, winners[row][lost[row]][0] & _AGENT_MASK, "writes"
                )
        self.bytes_written += data.size

    def atomic(
        self, waves: Array, addresses: Array, size: int, operands: Array, update: Callable[[Array, Array], Array]
    ) -> Array:
        at = self.locate("updates", waves, addresses, size)
        self._check_writes("updates", waves, at, size, Queue.LDS)
        self._check_visits("updates", waves, at, size, Queue.LDS)
        self._visit("updates", waves, at, size, Queue.LDS)
        old = np.empty((len(at), size), np.uint8)
        for turn in rounds(at):
            old[turn] = gather(self.bytes, at[turn], size)
            scatter(self.bytes, at[turn], update(old[turn], operands[turn]))
        self.bytes_read += old.size
        self.bytes_written += old.size
        return old

    def locate(self, verb: str, waves: Array, addresses: Array, size: int) -> Array:
        """Positions in `bytes`."""
        if (outside := addresses > self.size - size).any():
            row = first(outside)
            raise _violation(
                "lds-overrun", verb, waves[row], addresses[row], size, f"but only {self.size} are allocated"
            )
        at: Array = waves // self._clocks.waves_per_group * self.size + addresses
        return at

    def _check_writes(
        self, verb: str, waves: Array, at: Array, size: int, queue: Queue, data: Array | None = None
    ) -> None:
        stamps = gather(self._writes, at, size)
        if (stamps == stamps[:, :1]).all():
            stamps = stamps[:, :1]
        agents = stamps & _AGENT_MASK
        unordered = stamps >> _AGENT_BITS > self._clocks.known[waves[:, None], agents]
        if not unordered.any():
            return
        if queue != Queue.ASYNC_LOAD:  # these report in order, but may reach LDS in any
            unordered &= agents != self._clocks.agent(waves, queue)[:, None]
        if data is not None:
            unordered = unordered & _differing(gather(self.bytes, at, size), data)
        if unordered.any():
            row = first(unordered)
            agent = np.broadcast_to(agents, unordered.shape)[row][unordered[row]][0]
            raise self._race(verb, waves[row], at[row], size, agent, "writes")

    def _check_visits(self, verb: str, waves: Array, at: Array, size: int, queue: Queue) -> None:
        per_group = self._clocks.waves_per_group
        for (their_verb, their_queue), visits in self._visits.items():
            if their_verb == verb:
                continue
            known = self._clocks.known[:, their_queue::QUEUES]
            unknown = visits.latest.reshape(-1, per_group).repeat(per_group, axis=0) > known
            if their_queue == queue:
                everyone = np.arange(len(known))
                unknown[everyone, everyone % per_group] = False
            for other in np.flatnonzero(unknown.any(axis=0)):
                rows = np.flatnonzero(unknown[waves, other])
                unordered = gather(visits.tickets[other], at[rows], size) > known[waves[rows], other][:, None]
                if unordered.any():
                    row = rows[first(unordered)]
                    raise self._race(verb, waves[row], at[row], size, int(other) * QUEUES + their_queue, their_verb)

    def _visit(self, verb: str, waves: Array, at: Array, size: int, queue: Queue) -> None:
        per_group = self._clocks.waves_per_group
        if (verb, queue) not in self._visits:
            self._visits[verb, queue] = _Visits(
                np.zeros((per_group, len(self.bytes)), np.uint32), np.zeros(self._groups * per_group, np.uint32)
            )
        visits, tickets = self._visits[verb, queue], self._clocks.issued[queue, waves]
        visits.latest[waves] = tickets
        planes = waves % per_group * len(self.bytes)
        scatter(visits.tickets.reshape(-1), planes + at, tickets[:, None].repeat(size, axis=1))

    def _race(self, verb: str, wave: int, at: int, size: int, agent: int, their_verb: str) -> Violation:
        other, queue = divmod(int(agent), QUEUES)
        operation = _OPERATIONS[Queue(queue)]
        if other == wave % self._clocks.waves_per_group:
            why = f"before a wait covers this wave's {operation} that {their_verb} them"
            return _violation("not-waited", verb, wave, at % self.size, size, why)
        why = f"which wave {other}'s {operation} {their_verb}; that needs a wait in wave {other}, then a barrier"
        return _violation("lds-race", verb, wave, at % self.size, size, why)


def _differing(old: Array, new: Array) -> Array:
    """By byte. NaNs count as equal, since waves that reduce the same values may each keep another payload."""
    differing: Array = old != new
    for width in (2, 4):
        if old.shape[1] % width == 0 and differing.any():
            old_nan, new_nan = (np.isnan(np.ascontiguousarray(data).view(f"f{width}")) for data in (old, new))
            differing &= ~(old_nan & new_nan).repeat(width, axis=1)
    return differing


def _violation(kind: Kind, verb: str, wave: int, address: int, size: int, why: str) -> Violation:
    span = range(int(address), int(address) + size)
    return Violation(kind, f"{verb} LDS bytes [{span.start}, {span.stop}), {why}", int(wave), "LDS", span)
