"""Tune the Hopper kernels. `cases FILE` writes the tuner's input for the shipped table.

`fit LOG` fits the cost model to an xz file of `hopper_sweep`'s lines. `check LOG` judges such a fit on shapes that it
is not shown. Neither needs a card.
"""

import argparse
import csv
import json
import lzma
import zlib
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from narrowgemm_gluon.sm90 import cost
from narrowgemm_gluon.sm90.heuristics import legal

from .hopper_cases import MODEL_SHAPES, MOST_REGRET, ROWS, SHAPES, tokens_for
from .hopper_draws import PAIRS
from .hopper_training import fitted

_FOLDS = 4


class Timed(NamedTuple):
    problem: object
    mode: object
    times: dict


def write_cases(path):
    rows = [(*row.formats, m, *shape) for shape, row in product(SHAPES, ROWS) for m in tokens_for(shape)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("activations", "weights", "m", "n", "k"), *rows])


@cache
def _mode(pair):
    return pair.traits


def timed_case(record):
    pair, times = PAIRS[record["activations"], record["weights"]], record["times"]
    problem, mode = pair.problem(record["m"], record["n"], record["k"], fast_accum=True), _mode(pair)
    return Timed(problem, mode, {config: times[str(config)] for config in legal(problem, mode) if str(config) in times})


def records_of(path):
    return [json.loads(line) for line in lzma.decompress(path.read_bytes()).splitlines()]


def regrets(cases, network):
    """For each case, the time of the config that the network chooses over the best time."""
    chosen = (cost.fastest_first(problem, mode, list(times), network)[0] for problem, mode, times in cases)
    return np.array([case.times[config] / min(case.times.values()) for case, config in zip(cases, chosen, strict=True)])


def _judge(title, ratios):
    misses = f"{(ratios > MOST_REGRET).sum()} of {len(ratios)} over {MOST_REGRET}"
    print(f"{title}: the choice takes {ratios.mean():.3f} of the best time, {misses}, {ratios.max():.2f} at worst")


def divided(records, every=1):
    """One in `every` of the cases to fit to, and all those on the shapes of real models, which only judge a fit."""
    drawn, real = [], []
    for record in records:
        (real if (record["n"], record["k"]) in MODEL_SHAPES else drawn).append(record)
    return [*map(timed_case, drawn[::every])], [*map(timed_case, real)]


def fit(path):
    drawn, real = divided(records_of(path))
    np.savez(Path(cost.__file__).with_name("network.npz"), **vars(fitted(drawn)))
    _judge("The cases that it was fitted to", regrets(drawn, cost.fitted_network()))
    if real:
        _judge("Real models' shapes", regrets(real, cost.fitted_network()))


def check(path):
    drawn, _ = divided(records_of(path))
    folds = [zlib.crc32(b"(%d, %d)" % (case.problem.n, case.problem.k)) % _FOLDS for case in drawn]
    if len(set(folds)) < _FOLDS:
        raise SystemExit(f"{path} has too few shapes to hold one in {_FOLDS} out")
    ratios = []
    for held in range(_FOLDS):
        network = fitted([case for case, fold in zip(drawn, folds, strict=True) if fold != held])
        ratios += [*regrets([case for case, fold in zip(drawn, folds, strict=True) if fold == held], network)]
    _judge("Each shape, by a fit that was not shown it", np.array(ratios))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["cases", "fit", "check"])
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    {"cases": write_cases, "fit": fit, "check": check}[arguments.step](arguments.path)
