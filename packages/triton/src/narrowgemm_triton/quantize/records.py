"""The records of the portable quantizers, which differ in where their scales come from."""

from collections.abc import Sequence

from narrowgemm.backend import Plan, QuantizeKernel, QuantizeProblem

from ..toolchain import portable_rejects
from .tiles import LARGEST_BLOCK, LONGEST_GROUP, LONGEST_ROW, Tile, block_tiles, free_tiles, row_tiles

_PROLOGUE = ("residual", "norm", "norm_weight", "norm_bias", "gate", "multiplier", "hadamard")
_DYNAMIC = frozenset({*_PROLOGUE, "out_zero_point", "out_global_scale"})


class GroupQuantizer(QuantizeKernel[Tile]):
    name = "triton.quantize_groups"
    backend = "triton"
    rank = 1
    features = _DYNAMIC
    layouts = ("plain", "aiter_gfx950_scales", "aiter_gfx1250_scales", "aiter_gfx1250_16x4_scales")

    def rejects(self, problem: QuantizeProblem) -> str | None:
        rows, columns = problem.format.block
        if rows is None or columns is None or LONGEST_GROUP % columns or LARGEST_BLOCK % (rows * max(columns, 64)):
            return f"it finds scales for blocks whose sides are powers of two, up to {LARGEST_BLOCK} elements"
        return portable_rejects(problem.target)

    def configs(self, problem: QuantizeProblem) -> Sequence[Tile]:
        return free_tiles(problem) if problem.format.block[0] == 1 else block_tiles(problem)

    def plan(self, problem: QuantizeProblem, config: Tile) -> Plan:
        from .plans import quantize_launch

        return Plan((quantize_launch(problem, config, "block"),))


class RowQuantizer(QuantizeKernel[Tile]):
    name = "triton.quantize_rows"
    backend = "triton"
    rank = 1
    features = _DYNAMIC

    def rejects(self, problem: QuantizeProblem) -> str | None:
        if problem.format.block != (1, None) or problem.logical_shape("out")[2] > LONGEST_ROW:
            return f"it finds one scale for each row of up to {LONGEST_ROW} elements"
        return portable_rejects(problem.target)

    def configs(self, problem: QuantizeProblem) -> Sequence[Tile]:
        return row_tiles(problem)

    def plan(self, problem: QuantizeProblem, config: Tile) -> Plan:
        from .plans import quantize_launch

        return Plan((quantize_launch(problem, config, "row"),))


class GeneralQuantizer(QuantizeKernel[Tile]):
    """Any block. Static scales take one launch, a dynamic tensor scale two, and other dynamic scales three."""

    name = "triton.quantize"
    backend = "triton"
    rank = 0
    features = _DYNAMIC | {"static"}

    def rejects(self, problem: QuantizeProblem) -> str | None:
        if problem.format.global_scale and not problem.static:
            return f"dynamic nvfp4 scales are {GroupQuantizer.name}'s to find"
        return portable_rejects(problem.target)

    def configs(self, problem: QuantizeProblem) -> Sequence[Tile]:
        return free_tiles(problem)

    def plan(self, problem: QuantizeProblem, config: Tile) -> Plan:
        from .plans import measuring_plan, quantize_launch

        return (
            Plan((quantize_launch(problem, config, "static"),)) if problem.static else measuring_plan(problem, config)
        )
