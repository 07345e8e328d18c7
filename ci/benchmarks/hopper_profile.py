"""One call of ours and one of torch's for each case, for Nsight Compute. docs/hopper.md has the command."""

import torch

from narrowgemm._bench.peers import ScaledMm

from .hopper_cases import FP8_BLOCK, FP8_TENSOR
from .hopper_measure import Ours

CASES = [(256, 5120, 13824), (1000, 2112, 7168), (4096, 4096, 4096)]

if __name__ == "__main__":
    for row in (FP8_TENSOR, FP8_BLOCK):
        for m, n, k in CASES:
            weight = torch.randn(n, k, device="cuda", dtype=torch.bfloat16)
            ours = Ours(weight, row.a, row.w)
            a = ours.activations(m)
            calls = ours.checked_calls(a)[0], ScaledMm(weight, *row.formats).checked_calls(a)[0]
            print(f"{row}, {m} x {n} x {k}")
            with torch.cuda.profiler.profile():
                for call in calls:
                    call()
                torch.cuda.synchronize()
