"""Hypothesis's search through the sizes and data of one compiled variant."""

import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace

import hypothesis
import torch
from hypothesis import strategies as st

from narrowgemm_formats import DoesNotFitError

from .checking import check, choices_for
from .compiles import compiles
from .kinds.base import Case

_REDRAWS = 16
_CHOICES = 10 + 24 * _REDRAWS
_ONE_EMPTY_IN = 32


@dataclass
class Progress:
    """`case` is the one that is running, and `failed` the smallest so far that gave `error`."""

    examples: int = 0
    empty_examples: int = 0
    case: Case | None = None
    failed: Case | None = None
    error: str | None = None
    finished: bool = False


class _Stop(BaseException):
    """Hypothesis lets it through."""


class _FoundError(Exception):
    """Makes hypothesis shrink the case."""


def cases(variant, arch):
    """Each choice is a byte, which shrinks to the first option. A draw for each would cost more than the check."""
    witness, compiled = variant.witness, compiles(choices_for(variant.witness, arch))

    def decoded(picks):
        remaining = iter(picks)

        def choose(options):
            return options[next(remaining) * len(options) >> 8]

        def fits(case):
            return (choices := choices_for(case, arch)) and compiles(choices) <= compiled

        case = witness.refilled(choose)
        if choose(range(_ONE_EMPTY_IN)) == _ONE_EMPTY_IN // 2:
            return case.emptied(choose)
        drawn = (case.resized(choose, variant.edges, arch) for _ in range(_REDRAWS))
        if variant.narrowest:
            drawn = (replace(case, m=sized.m, batch=sized.batch) for sized in drawn)
        return next(filter(fits, drawn), case)

    return st.binary(min_size=_CHOICES, max_size=_CHOICES).map(decoded)


def is_usable(machine):
    """After an illegal access, every later call on a GPU fails until the process ends."""
    try:
        torch.zeros(1).to(machine.device).cpu()
    except RuntimeError:
        return False
    return True


def search(variant, machine, examples, seed, shrink_seconds, tell=lambda progress: None):
    """Calls `tell` before each example, since the process may not survive it."""
    progress, outcomes, deadline = Progress(), {}, float("inf")

    def outcome(case):
        nonlocal deadline
        progress.case = case
        tell(progress)
        try:
            check(case, machine)
        except DoesNotFitError:  # a layout may refuse a NaN scale
            return None
        except Exception as error:
            progress.failed, progress.error = case, "".join(traceback.format_exception_only(error)).strip()
            deadline = min(deadline, time.monotonic() + shrink_seconds * is_usable(machine))
            return progress.error
        if not progress.error:
            progress.empty_examples += case.empty
            progress.examples += not case.empty
        return None

    @hypothesis.seed(f"{seed} {variant.witness}")
    @hypothesis.settings(
        max_examples=4 * examples,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(cases(variant, machine.target))
    def run(case):
        if time.monotonic() >= deadline or (progress.examples >= examples and not progress.error):
            raise _Stop
        if case not in outcomes and not (progress.failed and case.work > progress.failed.work):
            outcomes[case] = outcome(case)
        if outcomes.get(case):
            raise _FoundError

    with suppress(_Stop, _FoundError):
        run()
    return replace(progress, case=None, finished=True)
