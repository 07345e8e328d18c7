"""Finding a case's fastest config: check each, time all once, and time the best few again."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from narrowgemm_reference import MismatchError

from .timing import Sprint
from .workloads import Workload

_CHALLENGERS = 3
_FINAL_LAPS = 5
_LEAST_GAIN = 1.02


class CardLostError(Exception):
    """A kernel faulted, after which no work can reach the card from this process."""

    def __init__(self, config: str, reason: str) -> None:
        super().__init__(reason)
        self.config = config


@dataclass
class Outcome:
    """Configs are named by their text. `guess` is the first that works, and `best` that or one that clearly beat it."""

    guess: str | None = None
    best: str | None = None
    checked: list[str] = field(default_factory=list)
    wrong: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    times: dict[str, float] = field(default_factory=dict)
    finals: dict[str, float] = field(default_factory=dict)


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:500]}"


def gpu_answers() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _winner(guess: str, laps: Sequence[Mapping[str, float]]) -> str:
    """A challenger must gain more than noise does: 2% in the median lap, and something in all laps but one."""
    gains = {name: sorted(lap[guess] / lap[name] for lap in laps) for name in laps[0]}
    clear = [name for name, gain in gains.items() if statistics.median(gain) >= _LEAST_GAIN and gain[1] > 1]
    return max(clear, key=lambda name: statistics.median(gains[name]), default=guess)


def search(workload: Workload, timed: bool, skipped: Collection[str] = ()) -> Outcome:
    outcome, sprint = Outcome(), Sprint[str]() if timed else None
    for config in workload.choice.kernel.configs(workload.choice.problem):
        name = str(config)
        if name in skipped:
            outcome.failed[name] = "it faulted in an earlier run"
            continue
        try:
            calls = workload.checked_calls(config, workload.count if sprint else 1)
            if sprint:
                sprint.enter(name, calls)
        except MismatchError as error:
            outcome.wrong[name] = str(error)
        except Exception as error:  # compilers and drivers raise their own types
            if timed and not gpu_answers():
                raise CardLostError(name, described(error)) from None
            outcome.failed[name] = described(error)
        else:
            outcome.checked.append(name)
    if sprint is None or not outcome.checked:
        return outcome
    guess = outcome.guess = outcome.best = outcome.checked[0]
    times = outcome.times = sprint.lap(outcome.checked, workload.rest)
    challengers = sorted((name for name in times if times[name] < times[guess]), key=times.__getitem__)[:_CHALLENGERS]
    if challengers:
        laps = [sprint.lap([guess, *challengers], workload.rest) for _ in range(_FINAL_LAPS)]
        outcome.finals = {name: statistics.median(lap[name] for lap in laps) for name in laps[0]}
        outcome.best = _winner(guess, laps)
    return outcome
