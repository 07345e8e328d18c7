"""Fit the Hopper cost model. `time FILE` records every config's time on a card, and `fit FILE` needs none."""

import argparse
import json
from collections import defaultdict
from dataclasses import astuple
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from harness.hopper import MAIN_PAIRS
from narrowgemm._timing import race
from narrowgemm_gluon.sm90 import cost
from narrowgemm_gluon.sm90.heuristic import legal

from .hopper_cases import SHAPES
from .hopper_measure import Ours

FITTED_SHAPES = [*SHAPES, (1024, 4096), (6144, 768)]
TOKENS = (1, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1000, 1500, 4096)
PAIRS = {cost.family(pair.mode): pair for pair in reversed(MAIN_PAIRS)}


def name_of(config):
    return json.dumps(astuple(config)[:2] + ((config.split,) if hasattr(config, "split") else ()))


def record_times(path):
    with path.open("w") as file:
        for (n, k), (family, pair) in tqdm([(shape, item) for shape in FITTED_SHAPES for item in PAIRS.items()]):
            ours = Ours(torch.randn(n, k, device="cuda", dtype=torch.bfloat16), pair.a, pair.w)
            for m in TOKENS:
                a = ours.activations(m)
                choice, configs = ours.choice(a), legal(pair.problem(m, n, k, fast_accum=True), pair.mode)
                rivals = {name_of(config): ours.calls(a, choice, config)[: 40 if m < 1000 else 4] for config in configs}
                times = race(rivals, rounds=1, rest=0.006 * (m >= 1000))
                print(json.dumps({"family": family, "m": m, "n": n, "k": k, "times": times}), file=file)


def fit_family(pair, records):
    """The rates, and for each record the time of the config that they choose over the best time."""
    from scipy.optimize import least_squares

    cases = []
    for record in records:
        problem = pair.problem(record["m"], record["n"], record["k"], fast_accum=True)
        timed = {
            config: record["times"][name_of(config)]
            for config in legal(problem, pair.mode)
            if name_of(config) in record["times"]
        }
        cases += [(problem, timed)] if timed else []
    mode, rates = pair.mode, defaultdict(lambda: 0.05)

    def misfits(logarithms=None):
        """Errors within a case matter more than its level, and those of fast configs most."""
        rates.update({} if logarithms is None else zip(rates, np.exp(logarithms).tolist(), strict=True))
        errors = []
        for problem, timed in cases:
            times = np.array(list(timed.values()))
            error = np.log([cost.microseconds(problem, mode, config, rates) for config in timed] / times)
            weights = (times.min() / times) ** 3
            errors += [weights * (error - 0.7 * np.average(error, weights=weights))]
        return np.concatenate(errors)

    misfits()
    start = np.log(
        [
            0.002 if "_" in name or name in ("store", "join") else 1.0 if name in ("start", "launch", "memory") else 0.2
            for name in rates
        ]
    )
    misfits(least_squares(misfits, start, bounds=(-12, 3), loss="soft_l1", f_scale=0.03, max_nfev=30).x)
    regrets = [
        timed[min(timed, key=lambda config: cost.microseconds(problem, mode, config, rates))] / min(timed.values())
        for problem, timed in cases
    ]
    return {name: float(f"{rate:.3g}") for name, rate in sorted(rates.items())}, regrets


def fit(path):
    records, fitted = [json.loads(line) for line in path.read_text().splitlines()], {}
    for family, pair in PAIRS.items():
        fitted[family], regrets = fit_family(pair, [record for record in records if record["family"] == family])
        print(
            f"{family}: the choice takes {np.mean(regrets):.3f} of the best time on average, {max(regrets):.2f} at worst"
        )
    Path(cost.__file__).with_name("rates.json").write_text(json.dumps(fitted, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["time", "fit"])
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    {"time": record_times, "fit": fit}[arguments.step](arguments.file)
