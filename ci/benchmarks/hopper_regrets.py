"""How far the Hopper heuristic is from our best config, where it is likeliest to be wrong."""

from dataclasses import replace
from itertools import cycle, pairwise

from narrowgemm._bench.cases import Case
from narrowgemm._bench.machine import machine_for
from narrowgemm._bench.search import search
from narrowgemm._bench.workloads import Workloads

from . import hopper_cases as cases


def surveyed():
    """Every mode on one shape, and then each other model's shape that is in no table with one mode in turn."""
    first = cases.UNSEEN_SHAPES[0]
    others = sorted(cases.MODEL_SHAPES - {first, *cases.SHAPES})
    return [*((row, first) for row in cases.ROWS), *zip(cycle(cases.ROWS), others)]


def sides(kernel, problem):
    """Both values of M at each change of the heuristic's tile."""
    tokens = (1, *range(8, cases.MOST_SURVEYED_TOKENS + 8, 8))
    tiles = [(m, kernel.configs(replace(problem, m=m))[0].tile) for m in tokens]
    return sorted({side for (m, tile), (_, after) in pairwise(tiles) if tile != after for side in (m, m + 1)})


def boundaries(row, shape):
    """The tuner's own search, which checks and times every config."""
    with machine_for("sm90") as machine:
        workloads = Workloads(machine)
        first = workloads.of(Case(*row.formats, 1, *shape)).choice
        for m in sides(first.kernel, first.problem):
            outcome = search(workloads.of(Case(*row.formats, m, *shape)), timed=True)
            assert not outcome.wrong | outcome.failed, outcome.wrong | outcome.failed
            times = outcome.finals or outcome.times
            best = min(times, key=times.get)
            yield {
                "mode": str(row), "m": m, "n": shape[0], "k": shape[1], "regret": times[outcome.guess] / times[best],
                "guess": outcome.guess, "best": best, "time": times[best],
            }  # fmt: skip
