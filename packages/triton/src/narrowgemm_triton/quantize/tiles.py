"""How a quantizer cuts its input into tiles."""

import math
from dataclasses import dataclass

from narrowgemm.backend import QuantizeProblem
from narrowgemm_formats import LAYOUTS, Tiling, ceil_div, power_of_two_above

LONGEST_GROUP = 1024
LONGEST_ROW = 32768  # 64 elements in each of 512 threads' registers
LARGEST_BLOCK = 16384

_WARP_LOAD = 256  # elements: 16 bytes of bf16 for each of 32 lanes
_MOST_WARPS = 16
_SHORTEST_RUN = 64


def scale_tiling(problem: QuantizeProblem) -> Tiling | None:
    return LAYOUTS[problem.out.layout].scale


@dataclass(frozen=True)
class Tile:
    """`rows` by `runs` runs of `run` columns, which a program holds in registers.

    In a `wide` one each thread has 32 adjacent columns, so an MX block's scale and rotation need no shuffle.
    """

    rows: int
    runs: int
    run: int
    warps: int
    wide: bool = False

    def spans_rows(self, problem: QuantizeProblem) -> bool:
        return self.runs * self.run >= problem.logical_shape("out")[2]

    def sweeps(self, problem: QuantizeProblem) -> bool:
        """Whether a program moves its tile along whole rows, as a norm needs if the tile is shorter than they are."""
        return problem.prologue.norm is not None and not self.spans_rows(problem)

    def group(self, problem: QuantizeProblem) -> int:
        """Columns that never straddle two scales or two runs."""
        return math.gcd(problem.format.block[1] or self.run, self.run)

    def padded_rows(self, problem: QuantizeProblem) -> int:
        """The grid covers a multiple of this, which takes in the padding of tiled scales."""
        tiling = scale_tiling(problem)
        return max(self.rows, tiling.tile[0] if tiling else 1)

    def count(self, problem: QuantizeProblem) -> int:
        batch, rows, k = problem.logical_shape("out")
        down = ceil_div(rows, self.padded_rows(problem)) * self.padded_rows(problem) // self.rows
        return batch * down * (1 if self.sweeps(problem) else ceil_div(k, self.runs * self.run))


def _shortest_run(problem: QuantizeProblem) -> int:
    whole_group = math.gcd(problem.format.block[1] or 1, LONGEST_GROUP)
    tiling = scale_tiling(problem)
    return max(_SHORTEST_RUN, whole_group * (tiling.tile[1] if tiling else 1), problem.prologue.hadamard or 1)


def _by_size(problem: QuantizeProblem, large: Tile, small: Tile) -> list[Tile]:
    """Small tiles come first while the GPU has room, since they finish sooner."""
    fills_gpu = large.count(problem) >= 2 * problem.target.compute_units
    return list(dict.fromkeys([large, small] if fills_gpu else [small, large]))


def row_tiles(problem: QuantizeProblem) -> list[Tile]:
    """Tiles of whole rows."""
    k = problem.logical_shape("out")[2]

    def tile(runs: int, least_warps: int) -> Tile:
        run = min(max(power_of_two_above(ceil_div(k, runs)), _shortest_run(problem)), _MOST_WARPS * _WARP_LOAD)
        warps = max(run // _WARP_LOAD, least_warps)
        return Tile(warps * _WARP_LOAD // run, ceil_div(k, run), run, warps)

    return _by_size(problem, tile(8, 2), tile(2, 1))


def block_tiles(problem: QuantizeProblem) -> list[Tile]:
    """Tiles as tall as a block, with no idle thread: it would read a residual that another is overwriting."""
    rows = problem.format.block[0] or 1
    run = max(_shortest_run(problem), 4 * _WARP_LOAD // rows)
    return [Tile(rows, 1, run, min(max(rows * run // (8 * _WARP_LOAD), 4), _MOST_WARPS))]


def free_tiles(problem: QuantizeProblem) -> list[Tile]:
    """Whole rows under a norm, if they fit. Else the widest run that wastes under an eighth of a row."""
    k = problem.logical_shape("out")[2]
    if problem.prologue.norm is not None and k <= LONGEST_ROW:
        return row_tiles(problem)
    run = max(next((size for size in (1024, 512) if -k % size <= k // 8), 256), _shortest_run(problem))
    large, small = Tile(4096 // run, 1, run, 4), Tile(1024 // run, 1, run, 4)
    steps, mxfp4 = problem.prologue, problem.format.name == "mxfp4"
    if problem.target.name == "sm90" and steps.gate is not None:  # AMD's gains have not been measured
        large = Tile(2048 // run, 1, run, 4)
    elif problem.target.name == "sm90" and mxfp4 and steps.residual is None:
        large = Tile(8192 // run, 1, run, 4, wide=True)
    return _by_size(problem, large, small)
