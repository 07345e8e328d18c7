"""GEMM configs: tiles fitted to a pair of formats, and their ranking by the time model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from narrowgemm.backend import GemmProblem
from narrowgemm.backend.amd_time import RATES, Tiling, Work, microseconds
from narrowgemm_formats import ceil_div

from .traits import MATRIX_K, Traits, is_ragged

_SHORTEST_DECODE_K = 256  # between two barriers
_FEWEST_SPLIT_TILES = 2  # K tiles in a part of a split K


@dataclass(frozen=True)
class Tile:
    """A workgroup's `m` by `n` outputs, its K tile, its waves along M and N, and the K tiles that its LDS holds.

    A tile that `decodes` is bound by memory, and runs the deep, simple main loop.
    """

    m: int
    n: int
    k: int
    waves_m: int
    waves_n: int
    stages: int
    decodes: bool

    @property
    def waves(self) -> int:
        return self.waves_m * self.waves_n


@dataclass(frozen=True)
class Config:
    """K is cut into at most `splits` parts, whose accumulators a second launch adds in order.

    `non_temporal` keeps the weights from displacing anything in the caches. It suits those that are read only once.
    """

    tile: Tile
    splits: int = 1
    non_temporal: bool = False


class TileLimits(NamedTuple):
    """What a tile may take. The formats decide its K tile and its stages."""

    m: int
    n: int
    longest_k: int
    stages: range
    lds_bytes: int
    decodes: bool


class Fitted(NamedTuple):
    tile: Tile
    resident: int  # workgroups that a CU's LDS holds


def fit(limits: TileLimits, waves: tuple[int, int], stage_bytes: Callable[[int], int]) -> Tile | None:
    """The longest K tile of which enough stages fit, and then as many stages as fit."""
    k = limits.longest_k
    while k >= (min(limits.longest_k, _SHORTEST_DECODE_K) if limits.decodes else MATRIX_K):
        stages = min(limits.lds_bytes // stage_bytes(k), limits.stages[-1])
        if stages in limits.stages:
            return Tile(limits.m, limits.n, k, *waves, stages, limits.decodes)
        k //= 2
    return None


def split_length(k: int, config: Config, traits: Traits) -> int:
    """The elements of K in each part. A part starts at a whole K tile and a whole word of scales."""
    granule = max(config.tile.k, traits.a.scale_run, traits.w.scale_run)
    return ceil_div(k, granule * config.splits) * granule


def _split_counts(problem: GemmProblem, work: Work, tile: Tile) -> Iterable[int]:
    if problem.batch_invariant or is_ragged(problem):
        return (1,)
    filling = min(work.compute_units // work.tiles(tile.m, tile.n), work.k // (_FEWEST_SPLIT_TILES * tile.k))
    return (1, filling) if filling > 1 else (1,)


def modelled_times(problem: GemmProblem, tiles: Sequence[Fitted]) -> dict[Config, float]:
    """In microseconds, for every tile whole, and split as far as fills the GPU."""
    work, rates = Work.of(problem), RATES[str(problem.target.name)]
    return {
        Config(tile, splits, tile.decodes and work.m <= tile.m): microseconds(
            rates, work, Tiling(tile.m, tile.n, tile.k, splits, resident)
        )
        for tile, resident in tiles
        for splits in _split_counts(problem, work, tile)
    }
