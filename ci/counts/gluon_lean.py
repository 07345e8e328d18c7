"""What makes an emulated launch of a Gluon GEMM lean. The tests assert it, and the report tabulates it."""

import re
from typing import NamedTuple

from .assembly import Counts, count

LDS_BYTES = {"gfx950": 160 << 10, "gfx1250": 320 << 10}
MOST_OTHER_PER_MFLOP = {"gfx950": 30, "gfx1250": 28}  # fp8 prefill
MOST_VECTOR_PER_ELEMENT = 5  # bf16 to MXFP4
_LANES = {"gfx950": 64, "gfx1250": 32}
_LOADS = ("buffer_load", "global_load", "tensor_load", "scratch_load")


class Lean(NamedTuple):
    """`bank_conflicts` is None where the emulator has no model of the banks."""

    counts: Counts
    lds_bytes: int
    loads: set[str]
    bank_conflicts: int | None


def widest_matrix_opcode(case):
    """A pattern for the instruction that takes the most of K, and of the tile, for these operands."""
    if case.a.startswith("int8"):
        return {"gfx950": "v_mfma_i32_16x16x64_i8", "gfx1250": "v_wmma_i32_16x16x64_iu8"}[case.target]
    if case.target == "gfx950":
        return "v_mfma_scale_f32_16x16x128_f8f6f4"
    return "v_wmma_scale_f32_32x16x128_f4" if case.mode == "mxfp4" else "v_wmma_f32_16x16x128_[fb][pf]8_[fb][pf]8"


def measure(launch):
    counts, conflicts = count(launch.assembly), launch.counts.bank_conflicts
    if conflicts is not None:
        lines, in_loop = launch.assembly.splitlines(), set(counts.main_loop)
        conflicts = sum(
            extra for line, extra in conflicts.items() if lines[line - 1].partition(";")[0].strip() in in_loop
        )
    return Lean(counts, launch.counts.lds_bytes, set(counts.opcodes(*_LOADS)), conflicts)


def check_lean(case, launch):
    lean = measure(launch)
    assert lean.counts.spills == 0
    assert lean.lds_bytes <= LDS_BYTES[case.target]
    assert lean.counts.matrix_opcodes
    assert all(re.fullmatch(widest_matrix_opcode(case), opcode) for opcode in lean.counts.matrix_opcodes)
    assert lean.counts.full_drains == 0
    assert not lean.bank_conflicts
    scale_loads = set() if case.mode == "a8w8" else {"buffer_load_dword"}
    assert lean.loads == ({"tensor_load_to_lds"} if case.target == "gfx1250" else {"buffer_load_dwordx4"} | scale_loads)
    return lean


def vector_per_element(target, launch, elements):
    return launch.counts.instructions["vector"] * _LANES[target] / elements
