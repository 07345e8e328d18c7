"""Write reports/amd-flydsl.md."""

import re
from pathlib import Path
from typing import NamedTuple

import flydsl
from tabulate import tabulate

from benchmarks.gfx1250 import KERNEL
from harness import checked_gemm, random_operand
from narrowgemm_emulator import emulate
from narrowgemm_flydsl.configs import shipped

from .assembly import Counts, count
from .flydsl_tiles import KERNELS, gfx1250_fp8, problem_for

REPORT = Path(__file__).parents[2] / "reports" / "amd-flydsl.md"
# AMD's own FlyDSL kernels of August 2026, compiled by flydsl 0.5.0 and counted in the same way.
AMD = {"flydsl.gfx950.a8w4": 28.8, "flydsl.gfx950.a4w4": 20.5, "flydsl.gfx1250.a8w4": 29.9, KERNEL: 28.3}
PREFILL = 32768, 8192, 8192
DECODE = 16, 8192, 8192


def prefill_config(kernel):
    return kernel.configs(problem_for(kernel, *PREFILL))[0]


class Measured(NamedTuple):
    """`bank_conflicts` covers the whole kernel, and is None where the emulator has no model of the banks."""

    counts: Counts
    lds_bytes: int
    bank_conflicts: int | None

    @property
    def loads(self):
        """The main loop's global loads."""
        return sorted(set(self.counts.opcodes("buffer_load", "global_load", "tensor_load")))


def measure(kernel, config):
    """Counts from the compiler's assembly with bf16 output, and LDS figures from one emulated and checked workgroup."""
    [launch] = kernel.plan(problem_for(kernel, *PREFILL), config).launches
    a, w = (random_operand(format, (8, config.k)) for format in (kernel.pair.a, kernel.pair.w))
    with emulate(kernel.pair.target) as run:
        checked_gemm(kernel.name, a, w, config=config)
    executed = run.launches[-1].counts
    conflicts = None if executed.bank_conflicts is None else sum(executed.bank_conflicts.values())
    return Measured(count(launch.assembly()), executed.lds_bytes, conflicts)


class Decode(NamedTuple):
    """`k_between_barriers` is None for a main loop that has no barrier."""

    config: object
    launches: int
    k_between_barriers: int | None
    non_temporal_loads: int
    scalar_spills: int


def decode(kernel):
    """What dispatch picks for activations as `quantize` gives them by default."""
    problem = problem_for(kernel, *DECODE, a_layout="plain")
    config = kernel.configs(problem)[0]
    launches = kernel.plan(problem, config).launches
    counts = count(next(launch for launch in launches if hasattr(launch.variant, "config")).assembly())
    barriers = len(counts.opcodes("s_barrier")) - len(counts.opcodes("s_barrier_wait"))
    k_per_trip = config.k * (config.buffers if kernel.pair.target == "gfx950" else 1)
    # On gfx1250 the waves that load weights do so in a branch, which may lie outside the shortest trip round the loop.
    with_branches = max((loop for loop in counts.loops if set(counts.main_loop) <= set(loop)), key=len)
    non_temporal = sum(bool(re.search(r" nt\b|TH_LOAD_NT", instruction)) for instruction in with_branches)
    return Decode(
        config, len(launches), k_per_trip // barriers if barriers else None, non_temporal, counts.scalar_spills
    )


def _markdown(rows, *headers):
    return tabulate(rows, headers, tablefmt="github", floatfmt=".1f", missingval="-")


def _prefill_table(measured):
    rows = []
    for name, kernel in KERNELS.items():
        config = prefill_config(kernel)
        found = measured[name, config]
        instructions = (", ".join(sorted(names)) for names in (found.counts.matrix_opcodes, found.loads))
        rows.append((name, str(config), found.counts.other_per_mflop, AMD.get(name), *instructions))
    return _markdown(rows, "Kernel", "Config", "Other/MFLOP", "AMD's kernel", "Matrix instruction", "Global loads")


def _decode_table():
    rows = [(name, str(found.config), *found[1:]) for name, kernel in KERNELS.items() for found in [decode(kernel)]]
    return _markdown(rows, "Kernel", "Config", "Launches", "K between barriers", "Non-temporal loads", "Scalar spills")


def _config_table(measured):
    rows = [
        (name, str(config), c.vgprs, c.spills, c.scalar_spills, c.other_per_mflop, c.full_drains, lds, conflicts)
        for (name, config), (c, lds, conflicts) in measured.items()
    ]
    registers = ("VGPRs", "Vector spills", "Scalar spills")
    return _markdown(rows, "Kernel", "Config", *registers, "Other/MFLOP", "Drains", "LDS bytes", "Conflicts")


def report():
    measured = {(name, c): measure(kernel, c) for name, kernel in KERNELS.items() for c in shipped(kernel.pair)}
    return f"""\
# FlyDSL kernels: counted, not timed

Made by `cd ci && python -m counts.flydsl_report` with flydsl {flydsl.__version__}.
None of these kernels has run on a GPU.

Other/MFLOP is the non-matrix instructions that a wave issues in the main loop, per million operations. The waves that
start transfers share that loop, so their instructions are included. The output is bf16, with no bias.

## Prefill

The config is the one that dispatch picks at M, N, K = {", ".join(map(str, PREFILL))}. AMD's kernels are those of
ROCm/FlyDSL in August 2026, counted in the same way.

{_prefill_table(measured)}

## Decode

Dispatch picks these at M, N, K = {", ".join(map(str, DECODE))}, for activations with plain scales.
A main loop with a dash has no barrier. The non-temporal loads are those in the main loop.

{_decode_table()}

## Every shipped config

A drain is a wait in the main loop that leaves no global load in flight. LDS bytes and the bank conflicts of LDS reads
are emulated, for 8 rows with plain scales; there is no public model of gfx1250's banks.

{_config_table(measured)}

## Tiles

In the [time model](../docs/amd-gluon.md), for fp8 on gfx1250:
{gfx1250_fp8()}.
"""


if __name__ == "__main__":
    REPORT.write_text(report())
