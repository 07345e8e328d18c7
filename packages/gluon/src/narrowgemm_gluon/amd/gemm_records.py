"""What the records of the AMD GEMMs share. Nothing here imports Triton."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from narrowgemm.backend import GemmKernel, GemmProblem, Operand
from narrowgemm_triton.toolchain import triton_rejects

from .limits import CHUNK, LONGEST_STRIDE, OLDEST_TRITON, within_reach
from .tiles import Config, Fitted, Tile, modelled_times
from .traits import FLOATS, MATRIX_K, MX_BLOCK, Traits, gate_halves, is_ragged, traits_of

_FP8 = ("e4m3fn", "e5m2")
_WHOLE_ROWS = ((1, None), (None, None))
_TALLEST = 1 << 30  # rows are counted in 32 bits
_MOST_MATRICES = 4095  # whose counts or offsets one wave searches


def _block(operand: Operand) -> tuple[int | None, int | None] | None:
    return operand.format.block if operand.format else None


def _is_mx(operand: Operand) -> bool:
    return operand.format is not None and (operand.format.scale, operand.format.block) == ("e8m0", (1, MX_BLOCK))


def _is_a8w8(a: Operand, w: Operand) -> bool:
    elements = a.element == w.element == "int8" or (a.element in _FP8 and w.element in _FP8)
    return elements and _block(a) in _WHOLE_ROWS and _block(w) in _WHOLE_ROWS


def _is_mxfp4(a: Operand, w: Operand) -> bool:
    return a.format == w.format == "mxfp4"


def _is_a8_mx(a: Operand, w: Operand) -> bool:
    return a.element in _FP8 and (_is_mx(a) or _block(a) in _WHOLE_ROWS) and _is_mx(w)


def _is_group(a: Operand, w: Operand) -> bool:
    blocks = {_block(a), _block(w)} - set(_WHOLE_ROWS)
    elements = {a.element, w.element} <= {*_FP8, "int4"}
    return elements and bool(blocks) and blocks <= {(1, MATRIX_K), (MATRIX_K, MATRIX_K)}


def _is_a16w4(a: Operand, w: Operand) -> bool:
    int4 = w.element == "int4" and _block(w) in ((1, 32), (1, 64), (1, 128))
    return a.element in FLOATS and (int4 or w.format == "mxfp4")


class Mode(NamedTuple):
    """A family of pairs of formats, which has a record of its own on each target."""

    name: str
    takes: Callable[[Operand, Operand], bool]
    pairs: str


A8W8 = Mode("a8w8", _is_a8w8, "int8 by int8, or fp8 or bf8 by either, with a scale per row or per tensor")
MXFP4 = Mode("mxfp4", _is_mxfp4, "mxfp4 by mxfp4")
A8_MX = Mode("a8_mx", _is_a8_mx, "fp8 or bf8 with MX, row or tensor scales by MX weights")
GROUP = Mode("group", _is_group, "fp8, bf8 and int4, with blocks of 1 or 128 rows by 128 on one side or both")
A16W4 = Mode("a16w4", _is_a16w4, "bfloat16 or float16 by mxfp4, or by int4 in groups of 32, 64 or 128")


class AmdGemm(GemmKernel[Config]):
    """It accepts activations and outputs of any strides, so that a row's bits never depend on where it lies."""

    backend = "gluon"
    rank = 100
    features = frozenset(
        {
            "bias",
            "activation",
            "gate",
            "fast_accum",
            "batch_invariant",
            "counts",
            "offsets",
            "zero_rest",
            "gather",
            "slots",
        }
    )
    target: str

    def __init__(self, mode: Mode, activation_layouts: Sequence[str], weight_layouts: Sequence[str]) -> None:
        self.name, self._mode = f"gluon.{self.target}.{mode.name}", mode
        self.activation_layouts, self.weight_layouts = (*activation_layouts, "plain"), (*weight_layouts, "plain")

    @abstractmethod
    def fitted_tiles(self, problem: GemmProblem, traits: Traits) -> Sequence[Fitted]: ...

    def tiles(self, problem: GemmProblem) -> list[Tile]:
        return [fitted.tile for fitted in self.fitted_tiles(problem, traits_of(problem))]

    def rejects(self, problem: GemmProblem) -> str | None:
        if not self._mode.takes(problem.a, problem.w):
            return f"it multiplies {self._mode.pairs}"
        traits = traits_of(problem)
        reason = _rejects_sizes(problem, traits) or _rejects_routing(problem, traits)
        return reason or self.rejects_on_target(problem, traits) or triton_rejects(OLDEST_TRITON)

    def rejects_on_target(self, problem: GemmProblem, traits: Traits) -> str | None:
        return None

    def modelled_times(self, problem: GemmProblem) -> dict[Config, float]:
        return modelled_times(problem, self.fitted_tiles(problem, traits_of(problem)))

    def configs(self, problem: GemmProblem) -> Sequence[Config]:
        times = self.modelled_times(problem)
        return sorted(times, key=times.__getitem__)

    def accumulator(self, problem: GemmProblem, config: Config) -> str:
        return "int32" if problem.a.element == "int8" else "float32"


def _rejects_sizes(problem: GemmProblem, traits: Traits) -> str | None:
    multiple = CHUNK * 8 // min(traits.a.bits, traits.w.bits)
    if problem.k % multiple:
        return f"it loads {CHUNK} bytes at a time, so K must be a multiple of {multiple}"
    longest_k = LONGEST_STRIDE * 8 // max(traits.a.bits, 8)
    if problem.m >= _TALLEST or 4 * problem.n >= LONGEST_STRIDE or problem.k >= longest_k:
        return f"it needs M below {_TALLEST}, N below {LONGEST_STRIDE // 4} and K below {longest_k}"
    if traits.a.scale_order == "by group" and problem.m >= _TALLEST // CHUNK:  # M is the stride between its words
        return f"in this layout of the scales it needs M below {_TALLEST // CHUNK}"
    if not (problem.w.data.rows_aligned and within_reach(problem.w.data)):
        return f"it needs weight rows that are contiguous, aligned to 16 bytes and under {LONGEST_STRIDE} bytes apart"
    return None


def _rejects_routing(problem: GemmProblem, traits: Traits) -> str | None:
    if not is_ragged(problem):
        return None
    if max(problem.batch, problem.w.data.shape[0]) > _MOST_MATRICES:
        return f"it routes rows to at most {_MOST_MATRICES} matrices"
    if not within_reach(problem.out):
        return f"it needs routed rows of the output under {LONGEST_STRIDE} bytes apart"
    if traits.halves != gate_halves(problem):
        return "it gates experts that span under 2 GiB each, and whose up rows start at a whole tile of their layout"
    if problem.scheduler.gather and traits.a.block_rows > 1:
        return "it gathers only rows that have scales of their own"
    return None
