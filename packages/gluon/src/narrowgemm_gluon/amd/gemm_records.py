"""What the records of the AMD GEMMs share. Nothing here imports Triton."""

from abc import abstractmethod
from collections.abc import Sequence

from narrowgemm.backend import GemmKernel, GemmProblem
from narrowgemm_formats import Format, ceil_div
from narrowgemm_triton.toolchain import triton_rejects

from .limits import LONGEST_STRIDE, OLDEST_TRITON, within_reach
from .sides import formats, step_elements
from .tiles import Config, Tile, ranked_configs

FP8 = ("e4m3fn", "e5m2")
_TALLEST = 1 << 30  # rows are counted in 32 bits


class AmdGemm(GemmKernel[Config]):
    """It accepts activations and outputs of any strides, so that a row's bits never depend on where it lies."""

    backend = "gluon"
    rank = 100
    features = frozenset({"bias", "activation", "fast_accum", "batch_invariant"})
    target: str

    @abstractmethod
    def rejects_formats(self, a: Format, w: Format) -> str | None: ...

    @abstractmethod
    def tiles(self, problem: GemmProblem) -> Sequence[Tile]: ...

    def rejects(self, problem: GemmProblem) -> str | None:
        if problem.target.name != self.target:
            return f"it is for {self.target}"
        if problem.a.format is None:
            return "it needs quantized activations"
        return self.rejects_formats(*formats(problem)) or _rejects_sizes(problem) or triton_rejects(OLDEST_TRITON)

    def configs(self, problem: GemmProblem) -> Sequence[Config]:
        return ranked_configs(problem, ceil_div(problem.k, step_elements(problem)), self.tiles(problem))

    def accumulator(self, problem: GemmProblem, config: Config) -> str:
        return "int32" if problem.a.element == "int8" else "float32"


def _rejects_sizes(problem: GemmProblem) -> str | None:
    multiple = 16 * max(format.per_byte for format in formats(problem))
    if problem.k % multiple:
        return f"it loads 16 bytes at a time, so K must be a multiple of {multiple}"
    if problem.m >= _TALLEST or max(4 * problem.n, problem.k) >= LONGEST_STRIDE:
        return f"it needs M below {_TALLEST}, N below {LONGEST_STRIDE // 4} and K below {LONGEST_STRIDE}"
    if not (problem.w.data.rows_aligned and within_reach(problem.w.data)):
        return f"it needs weight rows that are contiguous, aligned to 16 bytes and under {LONGEST_STRIDE} bytes apart"
    return None


class A8W8Gemm(AmdGemm):
    weight_layouts = ("aiter_16x16", "plain")

    def rejects_formats(self, a: Format, w: Format) -> str | None:
        if not (a.element == w.element == "int8" or (a.element in FP8 and w.element in FP8)):
            return "it multiplies int8 by int8, or fp8 or bf8 by either"
        if any(format.block not in ((1, None), (None, None)) for format in (a, w)):
            return "it needs a scale per row or per tensor"
        return None


class Mxfp4Gemm(AmdGemm):
    def rejects_formats(self, a: Format, w: Format) -> str | None:
        return None if a == w == "mxfp4" else "it multiplies mxfp4 by mxfp4"
