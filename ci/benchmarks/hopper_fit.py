"""Tune the Hopper kernels. `cases FOLDER` writes the tuner's input, and `fit LOG` fits the cost model to its log.

`check LOG` sets the model's choices against the log's best times, with no card.
"""

import argparse
import csv
import json
import random
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

from harness.hopper import MAIN_PAIRS, OTHER_PAIRS, Pair
from narrowgemm_gluon.sm90 import cost
from narrowgemm_gluon.sm90.heuristic import legal

from .hopper_cases import MODEL_SHAPES, MOST_REGRET, ROWS, SHAPES, tokens_for

_NEAR_ONE = ("start", "launch", "memory", "streaming", "l2", "latency", "stage")
_NUDGE = 1e-5
_FITTED_PAIRS = [*MAIN_PAIRS, Pair("bf16_mxfp4", "mxfp8", "mxfp4"), Pair("fp8_fp8", "fp8_group128", "fp8_group128")]
_FITTED_SHAPES = 84
_TOKEN_RANGES = ((2, 24), (16, 65), (48, 160), (128, 512), (256, 3000))
_MOST_WEIGHTS, _MOST_PRODUCTS = 250e6, 150e9


def _formats(pair):
    return str(pair.a).removeprefix("torch."), pair.w


def _fitted_cases():
    """Random shapes, none of them a model's in shapes/, with other values of M for each pair."""
    generator, shapes = random.Random(0), set()

    def between(low, high, multiple=1):
        return multiple * round(low * (high / low) ** generator.random() / multiple)

    while len(shapes) < _FITTED_SHAPES:
        n, k = between(500, 60000, 128), between(500, 30000, generator.choice((128, 512)))
        if 2e6 < n * k < _MOST_WEIGHTS and (n, k) not in shapes | MODEL_SHAPES:
            shapes.add((n, k))
            for pair, tokens in product(_FITTED_PAIRS, _TOKEN_RANGES):
                yield *_formats(pair), min(between(*tokens), int(_MOST_PRODUCTS / n / k)), n, k, "fast_accum"


def write_cases(folder):
    """The shapes of the shipped table, and further ones that only the model learns from."""
    shipped = [(*row.formats, m, *shape, "") for shape, row in product(SHAPES, ROWS) for m in tokens_for(shape)]
    for name, rows in (("shipped", shipped), ("fitted", _fitted_cases())):
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("activations", "weights", "m", "n", "k", "options"), *rows])


def _first_guess(name):
    if "_" in name or name in ("store", "join", "absent"):
        return 0.002
    return 4.0 if name == "sharpness" else 1.0 if name.startswith(_NEAR_ONE) else 0.2


def fit_family(cases):
    from scipy.optimize import least_squares

    rates = defaultdict(lambda: 1.0)

    def misfits(logarithms):
        """For each column of trial rates. Errors within a case matter more than its level, and fast configs' most."""
        trials, errors = dict(zip(rates, np.exp(logarithms), strict=True)), []
        for problem, mode, timed in cases:
            times = np.array(list(timed.values()))[:, None]
            error = np.log([cost.microseconds(problem, mode, config, trials) for config in timed] / times)
            weights = (times.min() / times) ** 3
            errors += [weights * (error - 0.7 * np.average(error, 0, weights[:, 0]))]
        return np.concatenate(errors)

    def slopes(logarithms):
        errors = misfits(logarithms[:, None] + _NUDGE * np.eye(len(rates), len(rates) + 1))
        return (errors[:, :-1] - errors[:, -1:]) / _NUDGE

    for problem, mode, timed in cases:  # names the rates
        for config in timed:
            cost.microseconds(problem, mode, config, rates)
    start = np.log([_first_guess(name) for name in rates])
    options = {"bounds": (-12, 3), "loss": "soft_l1", "f_scale": 0.05, "max_nfev": 30}
    best = least_squares(lambda logarithms: misfits(logarithms[:, None])[:, 0], start, slopes, **options).x
    return {name: float(f"{rate:.3g}") for name, rate in sorted(zip(rates, np.exp(best), strict=True))}


def regrets(cases, rates):
    """For each case, the time of the config that the rates choose over the best time."""
    return [
        timed[min(timed, key=lambda config: cost.microseconds(problem, mode, config, rates))] / min(timed.values())
        for problem, mode, timed in cases
    ]


def cases_by_family(log):
    pairs, families = {_formats(pair): pair for pair in MAIN_PAIRS + OTHER_PAIRS}, defaultdict(list)
    for record in map(json.loads, log.splitlines()):
        pair, times = pairs[record["activations"], record["weights"]], record["times"] | record["finals"]
        problem, mode = pair.problem(record["m"], record["n"], record["k"], fast_accum=True), pair.mode
        if timed := {config: times[str(config)] for config in legal(problem, mode) if str(config) in times}:
            families[cost.family(problem, mode)].append((problem, mode, timed))
    return dict(sorted(families.items()))


def _fit_all(families):
    with ProcessPoolExecutor() as pool:
        return dict(zip(families, pool.map(fit_family, families.values()), strict=True))


def _print_regrets(title, families, rates):
    print(title)
    rows = {family: regrets(cases, rates[family]) for family, cases in families.items()}
    for name, row in (*rows.items(), ("all", np.concatenate(list(rows.values())))):
        misses = f"{np.greater(row, MOST_REGRET).sum()} of {len(row)} over {MOST_REGRET}"
        print(f"  {name}: the choice takes {np.mean(row):.3f} of the best time, {misses}, {max(row):.2f} at worst")


def fit(path):
    families = cases_by_family(path.read_text())
    fitted = _fit_all(families)
    _print_regrets("The new rates", families, fitted)
    Path(cost.__file__).with_name("rates.json").write_text(json.dumps(fitted, indent=1) + "\n")


def check(path):
    families, seen, unseen = cases_by_family(path.read_text()), defaultdict(list), defaultdict(list)
    _print_regrets("The shipped rates", families, {family: cost.fitted_rates(family) for family in families})
    for family, cases in families.items():
        for problem, *rest in cases:
            (unseen if (problem.n, problem.k) in SHAPES else seen)[family].append((problem, *rest))
    _print_regrets("The report's shapes, with rates fitted to the others alone", unseen, _fit_all(seen))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["cases", "fit", "check"])
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    {"cases": write_cases, "fit": fit, "check": check}[arguments.step](arguments.path)
