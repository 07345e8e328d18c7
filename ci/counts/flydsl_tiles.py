"""Compare the FlyDSL kernels' configs with AITER's tuned tiles, both in the AMD time model. It needs no GPU."""

import argparse
import csv
import re
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.gfx1250 import KERNEL, published
from harness import gemm_problem
from narrowgemm.backend.amd_time import RATES, Tiling, Work, microseconds
from narrowgemm_flydsl.configs import modelled_time
from narrowgemm_flydsl.records import BACKEND

KERNELS = {kernel.name: kernel for kernel in BACKEND.kernels}
_MXFP4_TILE = re.compile(r"(?:BpreShuffle_|a4w4_blockscale_\d+x)(\d+)x(\d+)")
_MXFP4_K_TILE = 256


def problem_for(kernel, m, n, k, target=None, **options):
    """With both operands in the kernel's own layouts, unless `options` say otherwise."""
    pair = kernel.pair
    layouts = {"a_layout": pair.a_layout, "w_layout": pair.w_layout}
    return gemm_problem(target or pair.target, pair.a, pair.w, m, n, k, **layouts | options)


class Comparison(NamedTuple):
    """Of our modelled time over that of AITER's tile. `split` is a share of the shapes up to M = 1024."""

    shapes: int
    mean: float
    within_a_tenth: float
    split: float

    def __str__(self):
        return (
            f"over {self.shapes} shapes, our config takes {self.mean:.2f} times as long as AITER's on average, and "
            f"at most 1.1 times in {self.within_a_tenth:.0%}; it splits K in {self.split:.0%} of those up to M = 1024"
        )


def compare(kernel, tilings):
    ratios, splits = [], []
    for shape, theirs in tilings.items():
        problem = problem_for(kernel, *shape)
        work, config = Work.of(problem), kernel.configs(problem)[0]
        ours = modelled_time(kernel.pair, problem, config, work)
        ratios.append(ours / microseconds(RATES[kernel.pair.target], work, theirs))
        splits += [config.splits > 1] * (problem.m <= 1024)
    return Comparison(len(ratios), fmean(ratios), fmean(ratio <= 1.1 for ratio in ratios), fmean(splits))


def gfx1250_fp8():
    return compare(KERNELS[KERNEL], {shape: row.tiling for shape, row in published().items()})


def gfx950_mxfp4(aiter):
    tilings = {}
    for path in sorted(Path(aiter, "aiter", "configs").rglob("*a4w4_blockscale_tuned_gemm.csv")):
        for row in csv.DictReader(path.read_text().splitlines()):
            if tile := _MXFP4_TILE.search(row["kernelName"]):
                tiling = Tiling(int(tile[1]), int(tile[2]), _MXFP4_K_TILE, 1 << int(row["splitK"]))
                tilings[tuple(int(row[size]) for size in "MNK")] = tiling
    return compare(KERNELS["flydsl.gfx950.a4w4"], tilings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("aiter", help="a checkout of ROCm/aiter")
    print(f"gfx950 MXFP4: {gfx950_mxfp4(parser.parse_args().aiter)}")
    print(f"gfx1250 fp8: {gfx1250_fp8()}")
