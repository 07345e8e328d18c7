"""Write reports/amd-flydsl.md, and bring the modelled rows of the gfx1250 table up to date with the cost model."""

import statistics
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

import narrowgemm as ng
from benchmarks.gfx1250 import KERNEL, published
from harness import gemm_problem, random_operand
from narrowgemm.backend import pin
from narrowgemm_emulator import emulate
from narrowgemm_flydsl.configs import modelled, shipped
from narrowgemm_flydsl.cost import microseconds
from narrowgemm_flydsl.gfx1250 import table
from narrowgemm_flydsl.records import BACKEND

from .assembly import Counts, count

REPORT = Path(__file__).parents[2] / "reports" / "amd-flydsl.md"
KERNELS = {kernel.name: kernel for kernel in BACKEND.kernels}
# AMD's own FlyDSL kernels of August 2026, compiled by flydsl 0.5.0 and counted in the same way.
AMD = {"flydsl.gfx950.a8w4": 28.8, "flydsl.gfx950.a4w4": 20.5, "flydsl.gfx1250.a8w4": 29.9, KERNEL: 28.3}
PREFILL = 32768, 8192, 8192


def problem_for(kernel, m, n, k, **options):
    pair = kernel.pair
    return gemm_problem(pair.target, pair.a, pair.w, m, n, k, a_layout=pair.a_layout, w_layout=pair.w_layout, **options)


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
    """Counts from the compiler's assembly with bf16 output, and LDS figures from one emulated workgroup."""
    [launch] = kernel.plan(problem_for(kernel, *PREFILL), config).launches
    with emulate(kernel.pair.target) as run, pin(kernel.name, config):
        ng.gemm(random_operand(kernel.pair.a, (8, config.k)), random_operand(kernel.pair.w, (8, config.k)))
    executed = run.launches[-1].counts
    conflicts = None if executed.bank_conflicts is None else sum(executed.bank_conflicts.values())
    return Measured(count(launch.assembly()), executed.lds_bytes, conflicts)


def modelled_row(shape):
    kernel = KERNELS[KERNEL]
    return table.Row(str(modelled(kernel.pair, problem_for(kernel, *shape))[0]), "modelled")


def model_errors():
    """For each published shape, the model's time for AITER's tile over AITER's published time."""
    kernel = KERNELS[KERNEL]
    return [
        microseconds(kernel.pair, problem_for(kernel, *shape), theirs.config) / theirs.microseconds
        for shape, theirs in published().items()
    ]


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


def _config_table(measured):
    rows = [
        (name, str(config), counts.vgprs, counts.spills, counts.other_per_mflop, counts.full_drains, lds, conflicts)
        for (name, config), (counts, lds, conflicts) in measured.items()
    ]
    return _markdown(rows, "Kernel", "Config", "VGPRs", "Spills", "Other/MFLOP", "Drains", "LDS bytes", "Conflicts")


def _model_section():
    errors, rows, same = model_errors(), [], 0
    for (shape, theirs), error in zip(published().items(), errors, strict=True):
        ours, tile = table.read()[shape], theirs.config
        same += ours.config.startswith(f"{tile.m}x{tile.n}x")
        rows.append((*shape, *ours, f"{tile.m}x{tile.n}x{tile.k}", theirs.microseconds, error * theirs.microseconds))
    listing = _markdown(rows, "M", "N", "K", "Our config", "Source", "AITER's tile", "Published µs", "Modelled µs")
    return f"""\
The last three columns are all about AITER's kernel: its tile, its published time, and our cost model's estimate for
that tile. The estimate is {min(errors):.2f} to {max(errors):.2f} times the published time, and the median error is \
{statistics.median(abs(error - 1) for error in errors):.0%}.
Four of the model's constants were fitted to these same times, so this checks its form and not its predictions.
Our tile of outputs is AITER's in {same} of the {len(rows)} rows.

{listing}"""


def report():
    measured = {(name, c): measure(kernel, c) for name, kernel in KERNELS.items() for c in shipped(kernel.pair)}
    return f"""\
# FlyDSL kernels: counted, not timed

Made by `cd ci && python -m counts.flydsl_report` with flydsl 0.5.0. None of these kernels has run on a card.

Other/MFLOP is the non-matrix instructions that a wave issues in the main loop, per million operations. The waves that
start transfers share that loop, so their instructions are included. The output is bf16, with no bias.

## Prefill

The config is the one that dispatch picks at M, N, K = {", ".join(map(str, PREFILL))}. AMD's kernels are those of
ROCm/FlyDSL in August 2026, counted in the same way.

{_prefill_table(measured)}

## Every shipped config

A drain is a wait in the main loop that leaves no global load in flight. LDS bytes and the bank conflicts of LDS reads
are emulated; there is no public model of gfx1250's banks.

{_config_table(measured)}

## The gfx1250 A8W8 table

{_model_section()}
"""


if __name__ == "__main__":
    timed = {shape for shape, row in table.read().items() if row.source == "timed"}
    table.update({shape: modelled_row(shape) for shape in published() if shape not in timed})
    REPORT.write_text(report())
