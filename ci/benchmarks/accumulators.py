"""The worst error of each accumulator, as a share of sum(|a * w|): the measurements behind the bound."""

import argparse
import math
from collections import defaultdict

import numpy as np
import torch
from tabulate import tabulate

import narrowgemm as ng
import narrowgemm_reference as reference
from narrowgemm._tensor.arrays import to_numpy, to_reference
from narrowgemm.backend import journal, pin

PAIRS = [("fp8_row", "mxfp4"), ("fp8_group128", "fp8_block128"), ("int8_row", "int8_row"), ("bf8_row", "int4_group128")]
PAIRS += [(torch.bfloat16, "mxfp4"), (torch.float16, "int8_row"), (torch.float32, "mxfp8")]
LENGTHS = (512, 4096, 16384)


def leading_outlier(rows, k):
    x = torch.ones(rows, k)
    x[:, 0] = 256
    return x


DATA = {
    "Gaussian": torch.randn,
    "heavy-tailed": lambda rows, k: torch.distributions.StudentT(3.0).sample((rows, k)),
    "one sign": torch.rand,
    "256, then ones": leading_outlier,
}


def errors(a, w, **options):
    """(accumulator, error) for the default config and for the first of each other accumulator."""
    operands = to_reference(a), to_reference(w)
    exact, size = reference.gemm(*operands), reference.magnitude(*operands)
    with journal() as ran:
        ng.gemm(a, w, out_dtype=torch.float32, **options)
    kernel, problem = ran[0].kernel, ran[0].problem
    for accumulator, config in {kernel.accumulator(problem, c): c for c in reversed(kernel.configs(problem))}.items():
        with pin(kernel.name, config):
            y = to_numpy(ng.gemm(a, w, out_dtype=torch.float32, **options))
        yield accumulator, float(np.max(np.abs(y - exact) / size))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    torch.manual_seed(0)
    worst = defaultdict(lambda: dict.fromkeys(DATA, 0.0))
    for name, draw in DATA.items():
        for k in LENGTHS:
            x, weight = draw(128, k).to(device), draw(128, k).to(device)
            for a_kind, w_kind in PAIRS:
                a = x.to(a_kind) if isinstance(a_kind, torch.dtype) else ng.quantize(x, a_kind)
                w = ng.prepare(ng.quantize(weight, w_kind), activations=a_kind)
                for accumulator, error in (*errors(a, w, batch_invariant=True), *errors(a, w, fast_accum=True)):
                    worst[accumulator, k][name] = max(worst[accumulator, k][name], error)
    rows = [
        [accumulator, k, *by_data.values(), f"2^{math.log2(reference.ACCUMULATORS[accumulator]):.3g}"]
        for (accumulator, k), by_data in sorted(worst.items())
    ]
    print(tabulate(rows, ["accumulator", "K", *DATA, "c"], tablefmt="github", floatfmt=".1e"))


if __name__ == "__main__":
    main()
