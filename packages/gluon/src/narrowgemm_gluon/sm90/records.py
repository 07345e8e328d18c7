"""The Hopper back end: one record for each way of reading a weight. Importing it does not import Triton."""

from collections.abc import Sequence
from pathlib import Path

from narrowgemm.backend import Backend, GemmKernel, GemmProblem, Plan
from narrowgemm_triton.toolchain import triton_rejects

from . import strips
from .addressing import lines_between_matrices
from .configs import Config, Prefill
from .heuristic import ranked
from .modes import FP8, Mode, mode_of, unsupported_scales

_LARGEST_SIDE = 1 << 30  # TMA coordinates are 32-bit
_LARGEST_K = 1 << 22  # the schedule multiplies counts of blocks, tiles and groups in 32 bits
_NARROW = (*FP8, "int4")  # exact in an fp8 wgmma
_EXACT_IN_BF16 = (*FP8, "int8", "int4", "e2m1", "bfloat16")


class HopperGemm(GemmKernel[Config]):
    """Multiplies `weights` elements in `layout` by `activations` elements, in wgmma of `bits`-bit operands."""

    backend = "gluon"
    features = frozenset({"bias", "activation", "fast_accum", "batch_invariant"})

    def __init__(
        self, name: str, bits: int, activations: Sequence[str], weights: Sequence[str], layout: str = "plain"
    ) -> None:
        self.name, self.rank = f"gluon.sm90.{name}", 110 if bits == 8 else 100
        self.bits, self.activations, self.weights, self.weight_layouts = bits, activations, weights, (layout,)

    def mode(self, problem: GemmProblem) -> Mode:
        element = problem.a.element
        if self.bits == 16:
            return mode_of(problem, "float16" if element == "float16" else "bfloat16")
        return mode_of(problem, "int8" if problem.w.element == "int8" else "e5m2" if element == "e5m2" else "e4m3fn")

    def rejects(self, problem: GemmProblem) -> str | None:
        if problem.target.name != "sm90":
            return "it runs on sm90"
        if problem.a.element not in self.activations or problem.w.element not in self.weights:
            return f"it multiplies {' or '.join(self.activations)} activations by {' or '.join(self.weights)} weights"
        return self._rejects_scales(problem) or self._rejects_memory(problem) or triton_rejects("3.6.0")

    def _rejects_scales(self, problem: GemmProblem) -> str | None:
        if unsupported_scales(problem.a) or unsupported_scales(problem.w):
            return "it takes float scales for whole rows or for groups of 128, and MX scales for blocks of 32"
        mode = self.mode(problem)
        mx_activations = problem.a.format is not None and problem.a.format.scale == "e8m0"
        if (mx_activations or mode.rows.place == "folded") and mode.right != "bfloat16":
            return "only bf16 holds these MX scales exactly"
        if mode.right == "int8" and mode.summing != "direct":
            return "its integer sums take no group scales"
        if not problem.out.dtype.is_floating_point and mode.right != "int8":
            return "it has no integer sums"
        return None

    def _rejects_memory(self, problem: GemmProblem) -> str | None:
        w, lines = problem.w, problem.batch * max(problem.m, problem.n)
        if lines > _LARGEST_SIDE or problem.k > _LARGEST_K or lines * min(problem.m, problem.n) > _LARGEST_SIDE << 9:
            return f"it takes up to {_LARGEST_SIDE} rows in a batch, and K up to {_LARGEST_K}"
        if lines_between_matrices(w.data) is None or (w.element == "e2m1" and not (w.scale and w.scale.aligned)):
            return "TMA needs a weight whose rows are contiguous and start on 16-byte boundaries"
        return None

    def configs(self, problem: GemmProblem) -> Sequence[Config]:
        return ranked(problem, self.mode(problem))

    def accumulator(self, problem: GemmProblem, config: Config) -> str:
        mode = self.mode(problem)
        if mode.right not in FP8:
            return "int32" if mode.right == "int8" else "hopper_float32"
        return "hopper_fp8_fast" if isinstance(config, Prefill) and config.tile.loop == "direct" else "hopper_fp8"

    def plan(self, problem: GemmProblem, config: Config) -> Plan:
        from .plans import plan

        return plan(problem, self.mode(problem), config)


BACKEND = Backend(
    (
        HopperGemm("fp8_fp8", 8, _NARROW, FP8),
        HopperGemm("int8_int8", 8, ("int8", "int4"), ("int8",)),
        HopperGemm("fp8_mxfp4", 8, _NARROW, ("e2m1",), strips.MXFP4_FOR_FP8.name),
        HopperGemm("fp8_int4", 8, _NARROW, ("int4",), strips.INT4_FOR_FP8.name),
        HopperGemm("bf16_mxfp4", 16, _EXACT_IN_BF16, ("e2m1",), strips.MXFP4_FOR_BF16.name),
        HopperGemm("fp16_mxfp4", 16, ("float16",), ("e2m1",), strips.MXFP4_FOR_FP16.name),
        HopperGemm("a16_int4", 16, (*_EXACT_IN_BF16, "float16"), ("int4",), strips.INT4_FOR_16_BITS.name),
        HopperGemm("a16_w8", 16, (*_EXACT_IN_BF16, "float16"), (*FP8, "int8")),
    ),
    strips.LAYOUTS,
    (Path(__file__).with_name("tuned.csv"),),
)
