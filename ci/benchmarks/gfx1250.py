"""Time A8W8 on a gfx1250 GPU at the 48 shapes of AITER's tuned table, beside the times that AITER publishes.

gfx1250_published.csv holds those times and tiles, from a8w8_bpreshuffle_tuned_gemm.csv in ROCm/aiter (August 2026).
"""

import argparse
import csv
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from tabulate import tabulate
from tqdm import tqdm

import narrowgemm as ng
from narrowgemm._bench.timing import cold_copies, race
from narrowgemm.backend import journal, pin
from narrowgemm.backend.amd_time import Tiling
from narrowgemm.backend.targets import device_target
from narrowgemm.testing import check_gemm

KERNEL = "flydsl.gfx1250.a8w8"
QUOTED = {(16, 7168, 16384): 10.0, (16, 2112, 7168): 4.8}  # in the text of AITER's pull request 3969


class Published(NamedTuple):
    microseconds: float
    tiling: Tiling


def published():
    with Path(__file__).with_name("gfx1250_published.csv").open() as file:
        return {
            tuple(int(row[size]) for size in "mnk"): Published(
                float(row["microseconds"]), Tiling(*(int(row[f"tile_{size}"]) for size in "mnk"))
            )
            for row in csv.DictReader(file)
        }


def measure(shape, device):
    """The config that dispatch picks, and its microseconds. Every element is checked first."""
    m, n, k = shape
    a, weight = (ng.quantize(torch.randn(rows, k, device=device).bfloat16(), "fp8_row") for rows in (m, n))
    w, out = ng.prepare(weight, activations="fp8_row"), torch.empty(m, n, dtype=torch.bfloat16, device=device)
    with pin(KERNEL):
        with journal() as ran:
            ng.gemm(a, w, out=out.fill_(float("nan")))
        check_gemm(out, a, w)
        calls = [partial(ng.gemm, a, w.map(torch.clone), out=out) for _ in range(cold_copies(w.nbytes))]
        return ran[0].config, race({KERNEL: calls})[KERNEL]


def compare(shapes, device):
    """The table to print."""
    lines = []
    for shape, theirs in tqdm(shapes.items(), leave=False):
        config, ours = measure(shape, device)
        lines.append((*shape, ours, theirs.microseconds, QUOTED.get(shape), theirs.microseconds / ours, str(config)))
    headers = ("M", "N", "K", "ours, µs", "AITER's table, µs", "AITER quotes, µs", "AITER's table / ours", "config")
    return tabulate(lines, headers, tablefmt="github", floatfmt=".2f")


def main():
    parser, device = argparse.ArgumentParser(description=__doc__.splitlines()[0]), torch.device("cuda", 0)
    parser.parse_args()
    if not torch.cuda.is_available() or device_target(device).name != "gfx1250":
        parser.error("this needs a gfx1250 GPU as device 0, and a ROCm build of torch")
    torch.manual_seed(0)
    print(compare(published(), device))


if __name__ == "__main__":
    main()
