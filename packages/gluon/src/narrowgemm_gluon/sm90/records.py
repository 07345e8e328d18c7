"""The Hopper back end. Importing it does not import Triton."""

from collections.abc import Sequence

from narrowgemm.backend import Backend, GemmKernel, GemmProblem, Plan
from narrowgemm_triton.toolchain import triton_rejects

from .configs import Config, Prefill
from .heuristic import ranked
from .mxfp4_layout import Mxfp4Strips

_LARGEST_SIDE = 1 << 30  # TMA coordinates are 32-bit
_LARGEST_K = 1 << 22  # the schedule multiplies counts of blocks, tiles and groups in 32 bits


class Fp8Mxfp4Gemm(GemmKernel[Config]):
    name = "gluon.sm90.fp8_mxfp4"
    backend = "gluon"
    rank = 100
    weight_layouts = (Mxfp4Strips.name,)

    def rejects(self, problem: GemmProblem) -> str | None:
        if problem.target != "sm90":
            return "it runs on sm90"
        if problem.a.format not in ("fp8_row", "fp8_tensor") or problem.w.format != "mxfp4":
            return "it multiplies fp8_row or fp8_tensor activations by an mxfp4 weight"
        if problem.batch != 1:
            return "it multiplies one pair of matrices"
        if max(problem.m, problem.n) > _LARGEST_SIDE or problem.k > _LARGEST_K:
            return f"it takes M and N up to {_LARGEST_SIDE}, and K up to {_LARGEST_K}"
        if not (problem.w.data.aligned and problem.w.scale and problem.w.scale.aligned):
            return "it needs a prepared weight that starts on a 16-byte boundary"
        return triton_rejects("3.6.0")

    def configs(self, problem: GemmProblem) -> Sequence[Config]:
        return ranked(problem)

    def accumulator(self, problem: GemmProblem, config: Config) -> str:
        return "hopper_fp8_fast" if isinstance(config, Prefill) and not config.tile.promote else "hopper_fp8"

    def plan(self, problem: GemmProblem, config: Config) -> Plan:
        from .plans import plan

        return plan(problem, config)


BACKEND = Backend((Fp8Mxfp4Gemm(),), (Mxfp4Strips(),))
