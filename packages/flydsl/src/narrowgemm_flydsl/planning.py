"""From a problem and a config to launches: the GEMM, and a small one before or after it where needed."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from narrowgemm.backend import GemmProblem, Operand, Plan, View, dense_operand
from narrowgemm_formats import LAYOUTS, ceil_div

from . import kernels
from .device.reduction import Reduction
from .device.scale_shuffle import Scales
from .device.work import Shape, Strides
from .geometry import partial_pitch, reads_plain_scales, split_of, stores_directly, streams_weights
from .launcher import Launch, Pointer
from .variants import FRAGMENT, HELPER_THREADS, REDUCTION_COLUMNS, SCALE_ROWS, Config, EpilogueTraits, Pair, Variant

MOST_MATRICES = 65535  # along a grid's third axis
MOST_ROWS = 1 << 24  # the reduction has a workgroup for each row, and a grid is under 2^32 threads wide


def _byte_strides(view: View | None) -> list[int]:
    return [stride * view.dtype.itemsize for stride in view.strides] if view else [0, 0]


def _strides(view: View | None, rows_per_tile: int = 1) -> Strides:
    batch, row, *_ = _byte_strides(view)
    return Strides(batch, row * rows_per_tile)


def _scale_strides(operand: Operand) -> Strides:
    return _strides(operand.scale, SCALE_ROWS if LAYOUTS[operand.layout].scale else 1)


class _Planner:
    """Collects the launches of a problem whose tensors start `offsets` bytes after those of the call."""

    def __init__(self, pair: Pair, config: Config) -> None:
        self.pair, self.config = pair, config
        self.offsets: Mapping[str, int] = {}
        self.launches: list[Launch] = []
        self.scratch: dict[str, int] = {}

    def reserve(self, name: str, size: int) -> None:
        self.scratch[name] = max(size, self.scratch.get(name, 0))

    def add(
        self,
        problem: GemmProblem,
        build: Callable[[Any], Any],
        variant: Hashable,
        names: tuple[str | None, ...],
        *arguments: Any,
    ) -> None:
        pointers = tuple(Pointer(name, self.offsets.get(name, 0)) if name else None for name in names)
        self.launches.append(Launch(str(problem.target), build, variant, pointers, arguments))

    def tile_scales(self, problem: GemmProblem) -> GemmProblem:
        """Copies A's plain MX scales into the kernel's layout, as the tensor "tiled_scale"."""
        a, layout = problem.a, self.pair.a_layout
        assert a.scale
        matrices = problem.batch if a.scale.strides[0] else 1
        tiled = dense_operand(self.pair.a, (matrices, problem.m, problem.k), layout).scale
        assert tiled
        width = SCALE_ROWS * tiled.shape[2]
        batch_stride, row_stride, column_stride = a.scale.strides
        shape = Scales(problem.m, a.scale.shape[2], batch_stride, row_stride, column_stride, tiled.strides[0], width)
        grid = kernels.Grid(ceil_div(problem.m, SCALE_ROWS), ceil_div(width, 4 * HELPER_THREADS), matrices)
        self.add(problem, kernels.scale_shuffle, LAYOUTS[layout].scale, ("a_scale", "tiled_scale"), shape, grid)
        self.reserve("tiled_scale", tiled.span_bytes)
        return replace(problem, a=a._replace(scale=tiled, layout=layout))

    def variant(self, problem: GemmProblem, epilogue: EpilogueTraits) -> Variant:
        pair, config = self.pair, self.config
        return Variant(
            *(pair.target, pair.a, pair.w, replace(config, splits=1), epilogue),
            ragged=pair.target == "gfx1250" and problem.k % config.k != 0,
            plain_scales=problem.a.layout != pair.a_layout,
            streams_weights=streams_weights(problem, config),
            first_stepping=problem.target.first_stepping,
        )

    def gemm(self, problem: GemmProblem) -> None:
        config, a_scale = self.config, "a_scale"
        if problem.a.layout != self.pair.a_layout and not reads_plain_scales(problem, config):
            problem, a_scale = self.tile_scales(problem), "tiled_scale"
        a, w, m, n, bias = problem.a, problem.w, problem.m, problem.n, problem.epilogue.bias
        splits, split_tiles = split_of(problem.k, config)
        epilogue = EpilogueTraits(problem.out.dtype, bias.dtype if bias else None, problem.epilogue.activation)
        grid = kernels.Grid(ceil_div(m, config.m) * ceil_div(n, config.n), splits, problem.batch)
        inputs, outputs = ("a", a_scale, "w", "w_scale"), ("bias" if bias else None, "out")
        strides = _strides(a.data), _scale_strides(a), _strides(w.data, FRAGMENT), _scale_strides(w), _strides(bias)
        if splits == 1 and stores_directly(problem):
            shape = Shape(m, n, problem.k, split_tiles, 0, *strides, _strides(problem.out))
            self.add(problem, kernels.gemm, self.variant(problem, epilogue), (*inputs, *outputs), shape, grid)
            return

        pitch = partial_pitch(n)
        shape = Shape(m, n, problem.k, split_tiles, pitch, *strides, Strides(m * splits * pitch, splits * pitch))
        unfinished = self.variant(problem, EpilogueTraits())
        self.add(problem, kernels.gemm, unfinished, (*inputs, None, "partials"), shape, grid)
        reduction = Reduction(n, m, splits, pitch, *_byte_strides(bias), *_byte_strides(problem.out))
        grid = kernels.Grid(m, ceil_div(n, HELPER_THREADS * REDUCTION_COLUMNS), problem.batch)
        self.add(problem, kernels.reduction, epilogue, ("partials", *outputs), reduction, grid)
        self.reserve("partials", problem.batch * m * splits * pitch)


def plan(pair: Pair, problem: GemmProblem, config: Config) -> Plan:
    """A problem that is too large for one grid is taken in pieces, so that no size sends it to another kernel."""
    by_row = {"a": problem.a.data, "a_scale": problem.a.scale, "out": problem.out}
    by_matrix = by_row | {"w": problem.w.data, "w_scale": problem.w.scale, "bias": problem.epilogue.bias}
    planner = _Planner(pair, config)
    for matrix, row in product(range(0, problem.batch, MOST_MATRICES), range(0, problem.m, MOST_ROWS)):
        planner.offsets = {
            name: matrix * strides[0] + row * strides[1] * (name in by_row)
            for name, view in by_matrix.items()
            for strides in [_byte_strides(view)]
        }
        planner.gemm(
            replace(problem, batch=min(problem.batch - matrix, MOST_MATRICES), m=min(problem.m - row, MOST_ROWS))
        )
    return Plan(tuple(planner.launches), planner.scratch)
