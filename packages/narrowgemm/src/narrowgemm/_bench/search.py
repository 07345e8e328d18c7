"""Finding a case's fastest config: check each, time all once, and time the best few again."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from narrowgemm_reference import MismatchError

from .timing import ColdTimer
from .workloads import Workload

_CHALLENGERS = 3
_FINAL_REPETITIONS = 5
_LEAST_GAIN = 1.02


class GpuLostError(Exception):
    """A kernel faulted, after which no work can reach the GPU from this process."""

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


def _winner(guess: str, repetitions: Sequence[Mapping[str, float]]) -> str:
    """A challenger must gain more than noise does: 2% in the median repetition, and a little in all but one."""
    gains = {
        name: sorted(repetition[guess] / repetition[name] for repetition in repetitions) for name in repetitions[0]
    }
    clear = [name for name, gain in gains.items() if statistics.median(gain) >= _LEAST_GAIN and gain[1] > 1]
    return max(clear, key=lambda name: statistics.median(gains[name]), default=guess)


def search(workload: Workload, timed: bool, skipped: Collection[str] = ()) -> Outcome:
    outcome, timer = Outcome(), ColdTimer[str]() if timed else None
    for config in workload.choice.kernel.configs(workload.choice.problem):
        name = str(config)
        if name in skipped:
            outcome.failed[name] = "it faulted in an earlier run"
            continue
        try:
            calls = workload.checked_calls(config, workload.count if timer else 1)
            if timer:
                timer.enter(name, calls)
        except MismatchError as error:
            outcome.wrong[name] = str(error)
        except Exception as error:  # compilers and drivers raise their own types
            if timed and not gpu_answers():
                raise GpuLostError(name, described(error)) from None
            outcome.failed[name] = described(error)
        else:
            outcome.checked.append(name)
    if timer is None or not outcome.checked:
        return outcome
    guess = outcome.guess = outcome.best = outcome.checked[0]
    times = outcome.times = timer.repetition(outcome.checked, workload.rest)
    challengers = sorted((name for name in times if times[name] < times[guess]), key=times.__getitem__)[:_CHALLENGERS]
    if challengers:
        repetitions = [timer.repetition([guess, *challengers], workload.rest) for _ in range(_FINAL_REPETITIONS)]
        outcome.finals = {
            name: statistics.median(repetition[name] for repetition in repetitions) for name in repetitions[0]
        }
        outcome.best = _winner(guess, repetitions)
    return outcome
