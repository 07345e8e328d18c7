"""Times the emulator itself on a Triton GEMM, in CPU seconds, with every check on and compilation left out.

Run it as `OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 python benchmark.py`. It fails if a goal is missed.
"""

import resource
import statistics
import sys
import time

import torch
import triton
import triton.language as tl

from narrowgemm_emulator import emulate

TILE = 64
PEAK_BYTES = 2e9
# (M, N, K) and its goal in seconds. The larger ones show how time and memory grow.
SHAPES = {(100, 256, 512): 0.5, (512, 512, 1024): 4.0, (1024, 1024, 1024): None, (2048, 2048, 1024): None}


@triton.jit(do_not_specialize=["m"])
def gemm(a, w, c, m, n, k, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, 128):
        inner = start + tl.arange(0, 128)
        x = tl.load(a + rows * k + inner[None, :], rows < m, 0.0)
        total = tl.dot(x, tl.load(w + columns * k + inner[:, None]), total)
    tl.store(c + rows * n + columns, total, rows < m)


def cpu_seconds(m, n, k, dtype):
    a, w, c = torch.randint(-4, 5, (m, k)).to(dtype), torch.randint(-4, 5, (n, k)).to(dtype), torch.zeros(m, n)
    start = time.process_time()
    gemm[triton.cdiv(m, TILE), n // TILE](a, w, c, m, n, k, TILE)
    elapsed = time.process_time() - start
    if not torch.equal(c, a.float() @ w.float().T):
        sys.exit(f"the {m} x {n} x {k} product in {dtype} is wrong")
    return elapsed


def main():
    met = True
    print("| Target | Operands | M x N x K | CPU seconds | Goal | Seconds per GFLOP | Peak of the process, GB |")
    print("|---|---|---|---|---|---|---|")
    for (m, n, k), goal in SHAPES.items():
        for target in ("gfx950", "gfx1250"):
            for name, dtype in (("fp8", torch.float8_e4m3fn), ("bf16", torch.bfloat16)):
                with emulate(target):
                    cpu_seconds(TILE, TILE, 128, dtype)  # compiles
                    seconds = statistics.median(cpu_seconds(m, n, k, dtype) for _ in range(3 if goal else 1))
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
                met &= peak < PEAK_BYTES and (goal is None or seconds < goal)
                figures = f"{seconds:.2f} | {goal or ''} | {seconds / (2e-9 * m * n * k):.2f} | {peak / 1e9:.2f}"
                print(f"| {target} | {name} | {m} x {n} x {k} | {figures} |", flush=True)
    sys.exit(0 if met else "a goal was missed")


if __name__ == "__main__":
    main()
