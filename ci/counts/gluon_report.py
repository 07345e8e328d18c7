"""Write reports/amd-gluon.md."""

import itertools
from pathlib import Path

import torch
import triton
from tabulate import tabulate

from harness import checked_gemm, checked_quantize, random_operand
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm_emulator import emulate
from narrowgemm_gluon.amd.tiles import Config

from .assembly import count
from .gluon_cases import CASES, record
from .gluon_lean import MOST_OTHER_PER_MFLOP, MOST_VECTOR_PER_ELEMENT, check_lean, vector_per_element

REPORT = Path(__file__).parents[2] / "reports" / "amd-gluon.md"
QUANTIZED_SHAPE = 256, 7168
TEXT = """\
# Gluon kernels for AMD: counted, not timed

Made by `cd ci && python -m counts.gluon_report` with Triton {version}. Every kernel below ran in the emulator and
gave the right answer. None has run on a card.

## GEMMs

Other/MFLOP is the non-matrix instructions that a wave issues in the main loop, per million operations. No wave has
a loop of its own. The target for the largest A8W8 tile is {most[gfx950]} on gfx950 and {most[gfx1250]} on gfx1250.
Float scales per group cost a multiply-add for every sum and every 128 of K, which alone is 30.5 to 61. Decode tiles
are bound by memory, and their figure says little.

Drains are waits in the main loop that leave no global load in flight. Conflicts are extra passes of the main loop's
LDS reads over the banks; a dash means that the emulator has no bank model for the target. `buffer_load_dword` carries
only scales. Each kernel is shown on every tile for one pair of operands, and on its largest for the others.

{gemms}

## MX quantizers

Vector instructions executed for bf16 input at {shape[0]} x {shape[1]}, times the wave size, over the elements. The
target for MXFP4 is {vector}.

{quantizers}
"""


def gemm_row(case, tile):
    k = (2 * tile.stages + 3) * case.step
    a = in_layout(random_operand(case.a, (tile.m, k)), case.a_layout)
    w = in_layout(random_operand(case.w, (tile.n, k)), case.w_layout)
    with emulate(case.target) as run:
        checked_gemm(case.name, a, w, config=Config(tile))
    lean = check_lean(case, run.launches[-1])
    return {
        "Operands": f"{case.a} x {case.w}",
        "Layouts": f"{case.a_layout}, {case.w_layout}",
        "Tile": f"{tile.m} x {tile.n}",
        "Other/MFLOP": lean.counts.other_per_mflop,
        "VGPRs": lean.counts.vgprs,
        "Spills": lean.counts.spills,
        "LDS KiB": -(-lean.lds_bytes // 1024),
        "Drains": lean.counts.full_drains,
        "Conflicts": lean.bank_conflicts,
        "Matrix instruction": ", ".join(sorted(lean.counts.matrix_opcodes)),
        "Global loads": ", ".join(sorted(lean.loads)),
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
            "Spills": count(launch.assembly).spills,
            "LDS KiB": -(-launch.counts.lds_bytes // 1024),
            "Conversion": ", ".join(opcode for opcode in launch.counts.opcodes if opcode.startswith("v_cvt_scale")),
        }


def table(rows, digits):
    return tabulate(rows, "keys", "github", floatfmt=f".{digits}f", missingval="-")


def gemm_tables():
    for name, (first, *others) in itertools.groupby(CASES, lambda case: case.name):
        shown = [(first, tile) for tile in first.tiles] + [(case, case.tiles[-1]) for case in others]
        yield f"### {name}\n\n{table([gemm_row(*pair) for pair in shown], 1)}"


if __name__ == "__main__":
    torch.manual_seed(0)
    REPORT.write_text(
        TEXT.format(
            version=triton.__version__,
            most=MOST_OTHER_PER_MFLOP,
            vector=MOST_VECTOR_PER_ELEMENT,
            shape=QUANTIZED_SHAPE,
            gemms="\n\n".join(gemm_tables()),
            quantizers=table([row for target in MOST_OTHER_PER_MFLOP for row in quantizer_rows(target)], 2),
        )
    )
