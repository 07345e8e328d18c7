"""Time A8W8 on a gfx1250 card at the 48 shapes of AITER's tuned table, beside the times that AITER publishes.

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
from narrowgemm.backend.targets import device_target
from narrowgemm_flydsl.gfx1250 import table
from narrowgemm_flydsl.variants import Config
from narrowgemm_reference import ACCUMULATORS

KERNEL = "flydsl.gfx1250.a8w8"
QUOTED = {(16, 7168, 16384): 10.0, (16, 2112, 7168): 4.8}  # in the text of AITER's pull request 3969
_ROWS_CHECKED_AT_ONCE = 2048


class Published(NamedTuple):
    microseconds: float
    config: Config


def published():
    _, *lines = csv.reader(Path(__file__).with_name("gfx1250_published.csv").read_text().splitlines())
    return {
        (int(m), int(n), int(k)): Published(float(time), Config(*map(int, config))) for m, n, k, time, *config in lines
    }


def check(y, a, w):
    """Every element, against a float32 product on the same device, whose own error takes as much again."""
    weight = ng.dequantize(w).T
    for rows, values in zip(y.split(_ROWS_CHECKED_AT_ONCE), ng.dequantize(a).split(_ROWS_CHECKED_AT_ONCE), strict=True):
        expected = values @ weight
        bound = 2 * ACCUMULATORS["float32"] * (values.abs() @ weight.abs()) + 2.0**-8 * expected.abs()
        wrong = ~((rows - expected).abs() <= bound)
        if wrong.any():
            raise AssertionError(f"{int(wrong.sum())} outputs are out of bounds")


def measure(shape, device, every_config):
    """Microseconds by config, for the one that dispatch picks or for all. Each is checked before it is timed."""
    m, n, k = shape
    a, weight = (ng.quantize(torch.randn(rows, k, device=device).bfloat16(), "fp8_row") for rows in (m, n))
    w, out = ng.prepare(weight, activations="fp8_row"), torch.empty(m, n, dtype=torch.bfloat16, device=device)
    copies = [
        ng.QTensor.from_parts(w.data.clone(), w.scale, w.format, layout=w.layout, shape=w.shape)
        for _ in range(cold_copies(w.data.nbytes))
    ]

    def call(config, w):
        with pin(KERNEL, config):
            return ng.gemm(a, w, out=out)

    with journal() as ran:
        call(None, w)
    [choice] = ran
    configs = choice.kernel.configs(choice.problem) if every_config else [choice.config]
    for config in configs:
        out.fill_(float("nan"))
        check(call(config, w), a, weight)
    return race({config: [partial(call, config, copy) for copy in copies] for config in configs})


def compare(shapes, device, tune):
    """The table to print. With `tune`, each shape's fastest config replaces its row in the package's table."""
    lines = []
    for shape, theirs in tqdm(shapes.items(), leave=False):
        config, ours = min(measure(shape, device, tune).items(), key=lambda timed: timed[1])
        if tune:
            table.update({shape: table.Row(str(config), "timed")})
        lines.append((*shape, ours, theirs.microseconds, QUOTED.get(shape), theirs.microseconds / ours, str(config)))
    headers = ("M", "N", "K", "ours, µs", "AITER's table, µs", "AITER quotes, µs", "AITER's table / ours", "config")
    return tabulate(lines, headers, tablefmt="github", floatfmt=".2f")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tune", action="store_true", help="time every config, and save the fastest in the table")
    tune, device = parser.parse_args().tune, torch.device("cuda", 0)
    if not torch.cuda.is_available() or device_target(device).name != "gfx1250":
        parser.error("this needs a gfx1250 card as device 0, and a ROCm build of torch")
    torch.manual_seed(0)
    print(compare(published(), device, tune))


if __name__ == "__main__":
    main()
