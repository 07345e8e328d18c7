"""The back end that this package registers. Importing it does not import FlyDSL."""

from collections.abc import Sequence

from narrowgemm.backend import Backend, GemmKernel, GemmProblem, Plan, View
from narrowgemm_formats import FORMATS, Format

from .configs import ranked
from .geometry import STRIDE_LIMIT, partial_pitch
from .toolchain import flydsl_rejects
from .variants import CHUNK, MX_BLOCK, Config, Pair, is_mx


def _as_compiled(format: Format | None) -> Format | None:
    """A scale for the whole tensor is a scale for each row, with a stride of 0."""
    return FORMATS["fp8_row"] if format == "fp8_tensor" else format


def _is_dense(view: View) -> bool:
    return view.aligned and view.strides[1:] == (view.shape[2], 1) and view.strides[0] % CHUNK == 0


def _row_bytes(view: View) -> int:
    return view.strides[-2] * view.dtype.itemsize


class PreshuffledGemm(GemmKernel[Config]):
    """One pair of formats on one architecture, reading AITER's layouts for it."""

    backend = "flydsl"
    rank = 200
    features = frozenset({"bias", "activation", "fast_accum", "batch_invariant"})

    def __init__(self, target: str, name: str, a: str, w: str) -> None:
        self.name, self.target, self.pair = f"flydsl.{target}.{name}", target, Pair(target, FORMATS[a], FORMATS[w])
        self.activation_layouts = (self.pair.a_layout, "plain") if is_mx(self.pair.a) else ("plain",)
        self.weight_layouts = (self.pair.w_layout,)

    def rejects(self, problem: GemmProblem) -> str | None:
        if (_as_compiled(problem.a.format), _as_compiled(problem.w.format)) != (self.pair.a, self.pair.w):
            return f"it multiplies {self.pair.a} by {self.pair.w}"
        step = MX_BLOCK if is_mx(self.pair.w) else CHUNK
        if problem.k % step:
            return f"K is {problem.k}, and it needs a multiple of {step}"
        return self._memory_rejects(problem) or flydsl_rejects(problem.target)

    def _memory_rejects(self, problem: GemmProblem) -> str | None:
        a, w = problem.a, problem.w
        assert a.scale
        assert w.scale
        if not a.data.rows_aligned or _row_bytes(a.data) < a.data.shape[2]:
            return "it needs rows of a that are contiguous, apart, and start on 16-byte boundaries"
        preshuffled = [w.data, *[w.scale] * is_mx(self.pair.w), *[a.scale] * (a.layout != "plain")]
        if not all(map(_is_dense, preshuffled)):
            return "it needs preshuffled data and scales to be contiguous, and to start on a 16-byte boundary"
        columns = [view.strides[-1] * view.dtype.itemsize for view in (problem.epilogue.bias, problem.out) if view]
        rows = map(_row_bytes, (a.data, a.scale, w.data, w.scale))
        if max(partial_pitch(problem.n), *rows, *columns) >= STRIDE_LIMIT:
            return f"it needs rows and strides of under {STRIDE_LIMIT >> 20} MiB"
        if a.scale.strides[2] * a.scale.shape[2] >= 1 << 30:
            return "it needs each row of a's scales to lie within 1 GiB"
        return None

    def configs(self, problem: GemmProblem) -> Sequence[Config]:
        return ranked(self.pair, problem)

    def accumulator(self, problem: GemmProblem, config: Config) -> str:
        return "float32"

    def plan(self, problem: GemmProblem, config: Config) -> Plan:
        from .planning import plan

        return plan(self.pair, problem, config)


BACKEND = Backend(
    (
        PreshuffledGemm("gfx950", "a8w4", "mxfp8", "mxfp4"),
        PreshuffledGemm("gfx950", "a4w4", "mxfp4", "mxfp4"),
        PreshuffledGemm("gfx950", "a8w4_row", "fp8_row", "mxfp4"),
        PreshuffledGemm("gfx1250", "a8w8", "fp8_row", "fp8_row"),
        PreshuffledGemm("gfx1250", "a8w4", "mxfp8", "mxfp4"),
        PreshuffledGemm("gfx1250", "a4w4", "mxfp4", "mxfp4"),
        PreshuffledGemm("gfx1250", "a8w4_row", "fp8_row", "mxfp4"),
    )
)
