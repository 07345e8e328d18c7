"""Write reports/amd-gluon.md."""

import itertools
from pathlib import Path

import torch
import triton
from tabulate import tabulate

from harness import checked_gemm, checked_quantize
from narrowgemm_emulator import emulate
from narrowgemm_gluon.amd.tiles import Config

from .assembly import count
from .gluon_cases import CASES, EXPERTS, record
from .gluon_lean import (
    AITER_OTHER_PER_MFLOP,
    MOST_EXPERTS_OVER_DENSE,
    MOST_OTHER_PER_MFLOP,
    MOST_VECTOR_PER_32_MFMAS,
    MOST_VECTOR_PER_ELEMENT,
    check_lean,
    experts_and_dense,
    vector_per_element,
)

REPORT = Path(__file__).parents[2] / "reports" / "amd-gluon.md"
QUANTIZED_SHAPE = 256, 7168
TEXT = """\
# Gluon kernels for AMD: counted, not timed

Made by `cd ci && python -m counts.gluon_report` with Triton {version}. Every kernel below ran in the emulator and
gave the right answer. None has run on a GPU.

## GEMMs

Other/MFLOP is the non-matrix instructions that a wave issues in the main loop, per million operations. No wave has
a loop of its own. The target for the largest A8W8 tile is {most[gfx950]} on gfx950 and {most[gfx1250]} on gfx1250.
Float scales per group cost a multiply-add for every accumulator and group. Vector is the vector instructions for 32
matrix instructions; its target for block fp8 on gfx950's largest tile is {block}. Decode tiles are bound by memory, and
their figures say little.

AITER is the same count for the leanest of its Triton, Gluon and FlyDSL kernels of August 2026, dense or for experts, in
the config that it picks at M = N = K = 8192: `python -m counts.aiter_kernels PATH_TO_AITER TARGET`. Its assembly and
Composable Kernel GEMMs are not counted, and its gfx1250 config for block fp8 has a small tile. int4 in groups of 32
counts higher here: AITER rounds each scaled weight to bf16, where these kernels scale a partial accumulator.

Spills are of vector and of scalar registers. Drains are waits in the main loop that leave no global load in flight.
Conflicts are extra passes of the main loop's LDS reads over the banks; a dash means that the emulator has no bank model
for the target. A8W8 is shown on every tile, the other kernels on their smallest and largest, and further pairs of
operands on the largest.

{gemms}

## Experts

The first GEMM of a layer, which gathers its rows and applies the gate, against the dense GEMM on the same tile. Both
are compiled and counted here; the tests run them. For quantized activations, the target for the ratio is
{experts_ratio}.

{experts}

## MX quantizers

Vector instructions executed for bf16 input at {shape[0]} x {shape[1]}, times the wave size, over the elements. The
target for MXFP4 is {vector}.

{quantizers}
"""


def size_of(tile):
    return f"{tile.m} x {tile.n} x {tile.k}"


def gemm_row(case, tile):
    a, w = case.operands(tile.m, tile.n, (tile.stages + 3) * tile.k + case.k_multiple)
    with emulate(case.target) as run:
        checked_gemm(case.name, a, w, config=Config(tile, non_temporal=tile.m == 16))
    lean = check_lean(case, tile, run.launches[-1])
    return {
        "Operands": case.pair,
        "Layouts": f"{case.a_layout}, {case.w_layout}",
        "Tile": size_of(tile),
        "Other/MFLOP": lean.counts.other_per_mflop,
        "AITER": AITER_OTHER_PER_MFLOP.get((case.target, case.pair)) if tile == case.tiles()[-1] else None,
        "Vector": round(32 * lean.counts.vector_instructions / lean.counts.matrix_instructions),
        "VGPRs": lean.counts.vgprs,
        "Spills": f"{lean.counts.spills}, {lean.counts.scalar_spills}",
        "LDS KiB": -(-lean.lds_bytes // 1024),
        "Drains": lean.counts.full_drains,
        "Conflicts": lean.bank_conflicts,
        "Matrix instruction": ", ".join(sorted(lean.counts.matrix_opcodes)),
    }


def experts_row(case):
    tile, experts, dense = experts_and_dense(case)
    return {
        "Kernel": case.name,
        "Operands": case.pair,
        "Tile": size_of(tile),
        "Other/MFLOP": experts.other_per_mflop,
        "Dense": dense.other_per_mflop,
        "Ratio": experts.other_per_mflop / dense.other_per_mflop,
        "Spills": f"{experts.spills}, {experts.scalar_spills}",
    }


def quantizer_rows(target):
    kernel, x = record(f"gluon.{target}.quantize_mx"), torch.randn(QUANTIZED_SHAPE, dtype=torch.bfloat16)
    for format, layout, strip in itertools.product(("mxfp4", "mxfp8"), kernel.layouts, kernel.strips):
        with emulate(target) as run:
            checked_quantize(kernel.name, x, format, config=strip, layout=layout)
        (launch,) = run.launches
        yield {
            "Kernel": kernel.name,
            "Format": format,
            "Layout": layout,
            "Workgroup": f"{strip.rows} x {32 * strip.blocks}",
            "Vector/element": vector_per_element(target, launch, x.numel()),
            "VGPRs": count(launch.assembly).vgprs,
            "Spills": f"{count(launch.assembly).spills}, {count(launch.assembly).scalar_spills}",
            "LDS KiB": -(-launch.counts.lds_bytes // 1024),
            "Conversion": ", ".join(opcode for opcode in launch.counts.opcodes if opcode.startswith("v_cvt_scale")),
        }


def table(rows, digits):
    return tabulate(rows, "keys", "github", floatfmt=f".{digits}f", missingval="-")


def gemm_tables():
    for name, (first, *others) in itertools.groupby(CASES, lambda case: case.name):
        tiles = first.tiles() if first.mode == "a8w8" else (first.tiles()[0], first.tiles()[-1])
        shown = [(first, tile) for tile in tiles] + [(case, case.tiles()[-1]) for case in others]
        yield f"### {name}\n\n{table([gemm_row(*pair) for pair in shown], 1)}"


if __name__ == "__main__":
    torch.manual_seed(0)
    REPORT.write_text(
        TEXT.format(
            version=triton.__version__,
            most=MOST_OTHER_PER_MFLOP,
            vector=MOST_VECTOR_PER_ELEMENT,
            shape=QUANTIZED_SHAPE,
            block=MOST_VECTOR_PER_32_MFMAS,
            experts_ratio=MOST_EXPERTS_OVER_DENSE,
            experts=table([experts_row(case) for case in EXPERTS], 2),
            gemms="\n\n".join(gemm_tables()),
            quantizers=table([row for target in MOST_OTHER_PER_MFLOP for row in quantizer_rows(target)], 2),
        )
    )
