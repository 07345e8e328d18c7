"""What makes an emulated launch of a Gluon GEMM lean. The tests assert it, and the report tabulates it."""

import re
from typing import NamedTuple

from narrowgemm import Gate
from narrowgemm_gluon.amd.limits import LANES, LDS_BYTES

from .assembly import Counts, count

MOST_OTHER_PER_MFLOP = {"gfx950": 30, "gfx1250": 28}  # fp8 prefill
MOST_VECTOR_PER_ELEMENT = 5  # bf16 to MXFP4
MOST_VECTOR_PER_32_MFMAS = 140  # block fp8 prefill on gfx950
MOST_EXPERTS_OVER_DENSE = 1.15  # in instructions of the main loop
# The leanest of AITER's kernels of August 2026 for each pair, from `aiter_kernels` on Triton 3.9.0 and flydsl 0.5.0.
AITER_OTHER_PER_MFLOP = {
    ("gfx950", "bfloat16 x mxfp4"): 121.8,
    ("gfx950", "bfloat16 x int4_group128"): 774.4,
    ("gfx950", "bfloat16 x int4:bfloat16:1x32"): 433.8,
    ("gfx950", "mxfp8 x mxfp8"): 57.2,
    ("gfx950", "fp8_tensor x mxfp4"): 31.5,
    ("gfx950", "fp8_group128 x fp8_block128"): 194.5,
    ("gfx1250", "bfloat16 x mxfp4"): 274.7,
    ("gfx1250", "mxfp8 x mxfp8"): 173.6,
    ("gfx1250", "fp8_tensor x mxfp4"): 52.0,
    ("gfx1250", "fp8_group128 x fp8_block128"): 785.8,
}
_LOADS = ("buffer_load", "global_load", "tensor_load", "scratch_load")


class Lean(NamedTuple):
    """`bank_conflicts` is None where the emulator has no model of the banks."""

    counts: Counts
    lds_bytes: int
    loads: set[str]
    bank_conflicts: int | None


def widest_matrix_opcode(case, tile):
    """A pattern for the instruction that takes the most of K, and of the tile, for these operands."""
    family = "v_mfma" if case.target == "gfx950" else "v_wmma"
    if case.mode == "a16w4":
        return f"{family}_f32_16x16x32_b?f16"
    if case.a.startswith("int8"):
        return f"{family}_i32_16x16x64_iu?8"
    if case.target == "gfx1250" and case.mode == "a8w8":
        return "v_wmma_f32_16x16x128_[fb][pf]8_[fb][pf]8"
    if case.target == "gfx1250" and case.mode == "mxfp4" and not tile.decodes:
        return "v_wmma_scale_f32_32x16x128_f4"
    return f"{family}_scale_f32_16x16x128_f8f6f4"


def measure(launch):
    counts, conflicts = count(launch.assembly), launch.counts.bank_conflicts
    if conflicts is not None:
        lines, in_loop = launch.assembly.splitlines(), set(counts.main_loop)
        conflicts = sum(
            extra for line, extra in conflicts.items() if lines[line - 1].partition(";")[0].strip() in in_loop
        )
    return Lean(counts, launch.counts.lds_bytes, set(counts.opcodes(*_LOADS)), conflicts)


def check_lean(case, tile, launch):
    lean = measure(launch)
    assert (lean.counts.spills, lean.counts.scalar_spills) == (0, 0), f"{case} spills on {tile}"
    assert lean.lds_bytes <= LDS_BYTES[case.target]
    assert lean.counts.matrix_opcodes
    assert all(re.fullmatch(widest_matrix_opcode(case, tile), opcode) for opcode in lean.counts.matrix_opcodes)
    assert lean.counts.full_drains == 0
    assert not lean.bank_conflicts
    scale_loads = set() if case.mode == "a8w8" else {"buffer_load_dword"}
    assert lean.loads == ({"tensor_load_to_lds"} if case.target == "gfx1250" else {"buffer_load_dwordx4"} | scale_loads)
    return lean


def experts_and_dense(case):
    """The default tile of a layer's first GEMM at prefill, that GEMM's counts, and the dense one's on the same tile."""
    first = case.problem(32768, 4096, 4096, schedule="gather", experts=8, top_k=2, gate=Gate("silu"))
    config = case.kernel.configs(first)[0]
    launches = (case.kernel.plan(problem, config).launches[-1] for problem in (first, case.problem(4096, 4096, 4096)))
    return config.tile, *(count(launch.compile(case.target).asm["amdgcn"]) for launch in launches)


def vector_per_element(target, launch, elements):
    return launch.counts.instructions["vector"] * LANES[target] / elements
