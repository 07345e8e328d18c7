"""Drives the waves of a batch through a program."""

from collections.abc import Sequence

import numpy as np

from .._assembly import Statement
from .._errors import Violation
from .program import Jump, Pause, Program
from .state import Batch, Waves

_LOOPS_PER_TURN = 64


def _park(places: dict[int, Waves], position: int, waves: Waves) -> None:
    places[position] = places[position].joined(waves) if position in places else waves


class Scheduler:
    """Runs the waves that are furthest behind, so that those which a branch split meet again and share each step.

    `position` is the current instruction, and `executed` counts the waves that issued each.
    """

    def __init__(self, program: Program, statements: Sequence[Statement], step_limit: int) -> None:
        self._instructions, self._step_limit = program.instructions, step_limit
        self._lines = [statement.line for statement in statements]
        self.executed = [0] * len(statements)
        self.position = 0
        self._loops = 0
        self._ready: dict[int, Waves] = {}
        self._resting: dict[int, Waves] = {}
        self._blocked: dict[Pause, dict[int, Waves]] = {Pause.BARRIER: {}, Pause.NAMED_BARRIER: {}}

    def run(self, batch: Batch) -> None:
        self._ready[0] = Waves(batch, np.arange(batch.scalars.shape[1]))
        while self._ready or self._wake(batch):
            self.position = min(self._ready)
            self._advance(self._ready.pop(self.position))

    def _advance(self, waves: Waves) -> None:
        """Runs until control flow intervenes, or until the waves catch up with others."""
        batch, count, begin = waves.batch, len(waves.ids), self.position
        scoreboard, pending = batch.scoreboard, batch.scoreboard.pending.keys()
        outcome = None
        for position in range(begin, min(self._ready, default=len(self._instructions))):
            instruction = self._instructions[position]
            self.position, batch.line = position, self._lines[position]
            self.executed[position] += count
            if not pending.isdisjoint(instruction.uses):
                scoreboard.check(waves.ids, instruction.uses)
            if instruction.queue is not None:
                scoreboard.check(waves.ids, instruction.fills, instruction.queue)
                batch.clocks.issue(waves.ids, instruction.queue)
                scoreboard.expect(waves.ids, instruction.queue, instruction.fills, batch.line)
            if (outcome := instruction.step(waves)) is not None:
                break
        waves.steps += self.position + 1 - begin
        if waves.steps > self._step_limit:
            detail = (
                f"is still running after {self._step_limit} instructions; if it should be, raise Limits.instructions"
            )
            raise Violation("runaway", detail, int(waves.ids[0]))
        if isinstance(outcome, Jump):
            self._jump(waves, outcome)
        elif outcome is None or outcome is Pause.SLEEP:
            self._go(self._resting if outcome else self._ready, self.position + 1, waves)
        elif outcome is not Pause.END:
            _park(self._blocked[outcome], self.position, waves)

    def _jump(self, waves: Waves, jump: Jump) -> None:
        if jump.taken is not None and not jump.taken.all():
            self._go(self._ready, self.position + 1, waves.only(~jump.taken))
            if not jump.taken.any():
                return
            waves = waves.only(jump.taken)
        # A loop may be spinning on something that other waves have yet to do, so now and then it lets them run.
        backward = jump.to <= self.position
        self._loops += backward
        self._go(self._resting if backward and self._loops % _LOOPS_PER_TURN == 0 else self._ready, jump.to, waves)

    def _go(self, places: dict[int, Waves], position: int, waves: Waves) -> None:
        if position >= len(self._instructions):
            raise Violation("runaway", "runs past the last instruction without an s_endpgm", int(waves.ids[0]))
        _park(places, position, waves)

    def _wake(self, batch: Batch) -> bool:
        self._ready, self._resting = self._resting, {}
        gates = {Pause.BARRIER: batch.barrier, Pause.NAMED_BARRIER: batch.named_barriers}
        for kind, blocked in self._blocked.items():
            for position, waves in list(blocked.items()):
                passing = gates[kind].open[waves.ids]
                if passing.any():
                    gates[kind].enter(waves.ids[passing])
                    self._go(self._ready, position + 1, waves.only(passing))
                    del blocked[position]
                    if not passing.all():
                        blocked[position] = waves.only(~passing)
        if self._ready:
            return True
        if stuck := self._blocked[Pause.NAMED_BARRIER] or self._blocked[Pause.BARRIER]:
            self.position, waves = next(iter(stuck.items()))
            gate = batch.named_barriers if self._blocked[Pause.NAMED_BARRIER] else batch.barrier
            raise Violation("barrier", f"waits at {gate.absent(int(waves.ids[0]))}", int(waves.ids[0]))
        return False
