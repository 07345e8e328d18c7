"""Fit the AMD time model to AITER's tuned tables, and compare our tiles with AITER's in it. It needs no GPU.

The rows are those of the preshuffled row-scaled fp8 GEMM that name their tile and do not split K. The fit is least
squares on the logarithm of the time, with no rate above AMD's stated peak. Its error is cross-validated in five folds,
each holding out whole weight shapes.
"""

import argparse
import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from counts.gluon_cases import first_case
from narrowgemm.backend.amd_time import RATES, Rates, Tiling, Work, microseconds

_FOLDS = 5
_LEAST = Rates(1, 1, 1, 1, 1, k_tile=0.02, exposed=0.01)  # a K tile costs at least its barrier
_MOST = {
    "gfx950": Rates(10, operations=5e9 / 256, fetch=1e6, store=1e6, memory=8e6, k_tile=1, exposed=1),
    "gfx1250": Rates(10, operations=20e9 / 256, fetch=1e6, store=1e6, memory=19.6e6, k_tile=1, exposed=1),
}
_TILE = re.compile(r"(?:bpreshuflle_(?:8w_)?|wmma_t|cktile_[\dx]+_|a8w8_bpreshuffle_\d+x)(\d+)x(\d+)x(\d+)_")
_SPLITS = re.compile(r"_sk(?!1_)\d+_")


class Row(NamedTuple):
    work: Work
    tiling: Tiling
    microseconds: float


def read_rows(aiter, target):
    for path in sorted(Path(aiter, "aiter", "configs").rglob("*a8w8_bpreshuffle_tuned_gemm*.csv")):
        for row in csv.DictReader(path.read_text().splitlines()):
            tile = _TILE.search(row["kernelName"])
            unsplit = int(row["splitK"]) == 0 and not _SPLITS.search(row["kernelName"])
            if row["gfx"] == target and "float8" in row["q_dtype_w"] and tile and unsplit:
                work = Work(1, int(row["M"]), int(row["N"]), int(row["K"]), compute_units=int(row["cu_num"]))
                yield Row(work, Tiling(*map(int, tile.groups())), float(row["us"]))


def log_errors(rates, rows):
    return np.log([microseconds(rates, row.work, row.tiling) / row.microseconds for row in rows])


def fit(rows, target):
    bounds = np.log(_LEAST), np.log(_MOST[target])
    found = least_squares(lambda logs: log_errors(Rates(*np.exp(logs)), rows), np.log(RATES[target]), bounds=bounds)
    return Rates(*(float(f"{value:.3g}") for value in np.exp(found.x)))


def held_out_errors(rows, target):
    shapes = sorted({(row.work.n, row.work.k) for row in rows})
    errors = []
    for fold in range(_FOLDS):
        held = set(shapes[fold::_FOLDS])
        rates = fit([row for row in rows if (row.work.n, row.work.k) not in held], target)
        errors.extend(log_errors(rates, [row for row in rows if (row.work.n, row.work.k) in held]))
    return np.abs(np.expm1(errors))


def our_tiles(rows, target):
    """For each row, the modelled time of our default over that of AITER's tile, and whether ours splits K."""
    case = first_case(target, "a8w8")
    for work, tiling, _ in rows:
        times = case.kernel.modelled_times(case.problem(work.m, work.n, work.k))
        best = min(times, key=times.get)
        yield times[best] / microseconds(RATES[target], work, tiling), best.splits > 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("aiter", help="a checkout of ROCm/aiter")
    aiter = parser.parse_args().aiter
    for target in RATES:
        rows = list(read_rows(aiter, target))
        if not rows:
            parser.error(f"{aiter} has no tuned rows for {target}")
        median, ninth = np.quantile(held_out_errors(rows, target), [0.5, 0.9])
        print(f"{target}, {len(rows)} rows: {fit(rows, target)}")
        print(f"  error on held-out shapes: median {median:.1%}, nine in ten within {ninth:.1%}")
        ratios, splits = np.transpose(list(our_tiles(rows, target)))
        mean, ninth = np.exp(np.log(ratios).mean()), np.quantile(ratios, 0.9)
        print(f"  our tile over AITER's, modelled: geometric mean {mean:.2f}, nine in ten within {ninth:.2f}")
        print(f"  ours splits K in {splits.mean():.1%} of the rows")


if __name__ == "__main__":
    main()
