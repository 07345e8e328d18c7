"""From a problem and a config to launches: the GEMM, and a small one before or after it where needed."""

from dataclasses import replace

from narrowgemm.backend import GemmProblem, Operand, Plan, View, dense_operand
from narrowgemm_formats import LAYOUTS, ceil_div

from . import kernels
from .geometry import partial_pitch, split_of, stores_directly
from .launcher import Launch
from .parts.reduction import Reduction
from .parts.scale_shuffle import Scales
from .parts.work import Shape, Strides
from .variants import FRAGMENT, HELPER_THREADS, REDUCTION_COLUMNS, SCALE_ROWS, Config, Ending, Pair, Variant, is_mx


def _byte_strides(view: View | None) -> list[int]:
    return [stride * view.dtype.itemsize for stride in view.strides] if view else [0, 0]


def _strides(view: View | None, rows_per_tile: int = 1) -> Strides:
    batch, row, *_ = _byte_strides(view)
    return Strides(batch, row * rows_per_tile)


def _scale_strides(operand: Operand) -> Strides:
    return _strides(operand.scale, SCALE_ROWS if operand.format and is_mx(operand.format) else 1)


def _gemm(pair: Pair, problem: GemmProblem, config: Config, a_scale: str) -> Plan:
    target, a, w, m, n = pair.target, problem.a, problem.w, problem.m, problem.n
    splits, split_tiles = split_of(problem.k, config)
    ending = Ending(
        problem.out.dtype, problem.epilogue.bias.dtype if problem.epilogue.bias else None, problem.epilogue.activation
    )
    ragged = target == "gfx1250" and problem.k % config.k != 0
    variant = Variant(target, pair.a, pair.w, replace(config, splits=1), ending, ragged)
    grid = kernels.Grid(ceil_div(m, config.m) * ceil_div(n, config.n), splits, problem.batch)
    inputs, bias = ("a", a_scale, "w", "w_scale"), "bias" if problem.epilogue.bias else None
    strides = (
        _strides(a.data),
        _scale_strides(a),
        _strides(w.data, FRAGMENT),
        _scale_strides(w),
        _strides(problem.epilogue.bias),
    )
    if splits == 1 and stores_directly(problem):
        shape = Shape(m, n, problem.k, split_tiles, 0, *strides, _strides(problem.out))
        return Plan((Launch(target, kernels.gemm, variant, (*inputs, bias, "out"), (shape, grid)),))

    pitch = partial_pitch(n)
    shape = Shape(m, n, problem.k, split_tiles, pitch, *strides, Strides(m * splits * pitch, splits * pitch))
    first = Launch(target, kernels.gemm, replace(variant, ending=Ending()), (*inputs, None, "partials"), (shape, grid))
    reduction = Reduction(n, m, splits, pitch, *_byte_strides(problem.epilogue.bias), *_byte_strides(problem.out))
    grid = kernels.Grid(m, ceil_div(n, HELPER_THREADS * REDUCTION_COLUMNS), problem.batch)
    second = Launch(target, kernels.reduction, ending, ("partials", bias, "out"), (reduction, grid))
    return Plan((first, second), {"partials": problem.batch * m * splits * pitch})


def plan(pair: Pair, problem: GemmProblem, config: Config) -> Plan:
    """Plain MX scales of A are first copied into the kernel's layout."""
    a = problem.a
    assert a.scale
    if a.layout == pair.a_layout:
        return _gemm(pair, problem, config, "a_scale")
    matrices = problem.batch if a.scale.strides[0] else 1
    tiled = dense_operand(pair.a, (matrices, problem.m, problem.k), pair.a_layout).scale
    assert tiled
    width = SCALE_ROWS * tiled.shape[2]
    (_, rows, columns), (batch_stride, row_stride, column_stride) = a.scale.shape, a.scale.strides
    shape = Scales(rows, columns, batch_stride, row_stride, column_stride, tiled.strides[0], width)
    grid = kernels.Grid(ceil_div(problem.m, SCALE_ROWS), ceil_div(width, 4 * HELPER_THREADS), matrices)
    tiling, tensors = LAYOUTS[pair.a_layout].scale, ("a_scale", "tiled_scale")
    shuffle = Launch(pair.target, kernels.scale_shuffle, tiling, tensors, (shape, grid))
    gemm = _gemm(pair, replace(problem, a=a._replace(scale=tiled, layout=pair.a_layout)), config, "tiled_scale")
    return Plan((shuffle, *gemm.launches), {"tiled_scale": tiled.span_bytes, **gemm.scratch})
