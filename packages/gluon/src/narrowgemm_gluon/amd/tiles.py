"""GEMM configs, and the guess at the best one for a problem."""

from collections.abc import Sequence
from dataclasses import dataclass

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div

STEP_BYTES = 128  # of each row per trip through a main loop: a cache line, and the K of an fp8 matrix instruction

_TALLEST_DECODE_TILE = 64
_FLOOR_STEPS = 4  # filling the pipeline and storing the tile, in steps
_STEPS_OF_A_PART = (2, 4)  # the fewest that a split of K may leave
_REDUCTION_COST = 2**11  # a second launch, in rows loaded by one processor


@dataclass(frozen=True)
class Tile:
    """A workgroup's `m` by `n` outputs, its waves along each, and the K steps that its LDS holds."""

    m: int
    n: int
    waves_m: int
    waves_n: int
    stages: int

    @property
    def waves(self) -> int:
        return self.waves_m * self.waves_n

    @property
    def decodes(self) -> bool:
        """Whether it is bound by memory, and so runs the deep, simple pipeline."""
        return self.m <= _TALLEST_DECODE_TILE

    def count(self, problem: GemmProblem) -> int:
        return problem.batch * ceil_div(problem.m, self.m) * ceil_div(problem.n, self.n)


@dataclass(frozen=True)
class Config:
    """K is cut into at most `splits` parts, whose sums a second launch adds in order."""

    tile: Tile
    splits: int = 1


def _cost(problem: GemmProblem, steps: int, config: Config) -> float:
    """A rough time, in rows of one step loaded by the busiest processor. It was not fitted to timings."""
    tile = config.tile
    rounds = ceil_div(tile.count(problem) * config.splits, problem.target.compute_units)
    arithmetic = tile.m * tile.n / 128  # it matches the loads at 256 by 256
    # A decode tile fetches only the rows that exist, and does not overlap its own loads and arithmetic.
    step = min(tile.m, problem.m) + tile.n + arithmetic if tile.decodes else max(tile.m + tile.n, arithmetic)
    main = rounds * (ceil_div(steps, config.splits) + _FLOOR_STEPS) * step
    if config.splits == 1:
        return main
    partial_bytes = 4 * config.splits * problem.batch * problem.m * problem.n
    return main + _REDUCTION_COST + 2 * partial_bytes / (STEP_BYTES * problem.target.compute_units)


def ranked_configs(problem: GemmProblem, steps: int, tiles: Sequence[Tile]) -> list[Config]:
    """Every tile whole, and split as far as fills the card, cheapest first.

    Unsplit tiles all add the same matrix instructions in the same order, so they agree to the bit.
    """
    configs = [Config(tile) for tile in tiles]
    if not problem.batch_invariant:
        for tile in tiles:
            counts = {
                min(problem.target.compute_units // tile.count(problem), steps // least) for least in _STEPS_OF_A_PART
            }
            configs += [Config(tile, splits) for splits in sorted(counts) if splits > 1]
    return sorted(configs, key=lambda config: _cost(problem, steps, config))
