"""The legal configs for a problem, in the order of their modelled time."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from operator import itemgetter

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div

from . import cost
from .configs import Config, Decode, DecodeTile, Prefill, PrefillTile
from .tiles import decode_tiles, prefill_tiles
from .traits import K_TILE, WARPGROUP_ROWS, Traits

LARGEST_CLUSTER = 8

_PREFETCHED_ELEMENTS = 5_000_000  # about what memory delivers between one kernel's last load and the next one's first
_MOST_REDUCED = 512  # columns that the last block of a decode tile adds up, over all its partials
_MOST_SPLITS = 16
_FEW_TOKENS = 64
_MOST_DECODE_TOKENS = 512
_PROMOTION_K_TILES = 4
_NARROWEST_MULTICAST = 128  # columns of a tile, and tokens


def splittings(tile: DecodeTile, problem: GemmProblem) -> list[Decode]:
    """K whole, and in as many parts as fill the GPU once, twice and three times. Clusters fill it less fully."""
    tiles, iterations, sms = tile.count(problem), tile.iterations(problem), problem.target.compute_units
    ways = {(1, False)}
    for fills in (1, 2, 3):
        most = min(iterations, fills * sms // tiles)
        sizes = range(min(most, LARGEST_CLUSTER), 1, -1)
        size = next((size for size in sizes if cost.clusters_held(size, fills, sms) >= tiles), 1)
        apart = min(most, _MOST_REDUCED // tile.columns, _MOST_SPLITS)
        ways |= {(size, size > 1), (apart, False) if apart > size else (1, False)}
    k_tiles = _PREFETCHED_ELEMENTS // (problem.batch * ceil_div(problem.n, WARPGROUP_ROWS) * WARPGROUP_ROWS * K_TILE)
    return [Decode(tile, splits, max(1, k_tiles // splits), clustered=clustered) for splits, clustered in sorted(ways)]


def schedules(tile: PrefillTile, problem: GemmProblem) -> list[Prefill]:
    """Whole tiles; the last wave's shared out by K; and either even parts of each, or the last two waves'."""
    tiles, iterations, sms = tile.count(problem), tile.iterations(problem), problem.target.compute_units
    rest = tiles % sms
    splits = {(sms, rest), (sms // tiles * tiles, tiles) if tiles < sms else (sms, rest + sms)}
    useful = [(blocks, split) for blocks, split in sorted(splits) if split % blocks and split * iterations >= blocks]
    return [Prefill(tile, min(tiles, sms)), *(Prefill(tile, *schedule) for schedule in useful)]


def _keeps_bits(tile: DecodeTile | PrefillTile, traits: Traits) -> bool:
    """Whether the tile rounds as every other such tile does, given that K is not split."""
    if traits.accumulation == "scaled":
        return True
    promoted = isinstance(tile, DecodeTile) or tile.loop == "promoted"
    return not tile.swapped and (traits.accumulation == "direct" or (promoted and tile.k_tiles == _PROMOTION_K_TILES))


@cache
def _legal_tiles(
    traits: Traits, fast_accum: bool, invariant: bool
) -> list[tuple[DecodeTile | PrefillTile, cost.Rates]]:
    def is_legal(tile: DecodeTile | PrefillTile) -> bool:
        if invariant:
            return _keeps_bits(tile, traits)
        return fast_accum or traits.accumulation != "promoted" or isinstance(tile, DecodeTile) or tile.loop != "direct"

    tiles: tuple[DecodeTile | PrefillTile, ...] = (*decode_tiles(traits), *prefill_tiles(traits))
    return [(tile, cost.rates(tile, traits)) for tile in tiles if is_legal(tile)]


def modelled(problem: GemmProblem, traits: Traits) -> Iterator[tuple[float, Config]]:
    """Each legal config after its time. A batch-invariant call never splits K."""
    streaming, sms = cost.streaming_time(problem, traits), problem.target.compute_units
    ways = 1 if problem.batch_invariant else None
    for tile, rates in _legal_tiles(traits, problem.fast_accum, problem.batch_invariant):
        if isinstance(tile, DecodeTile) and problem.m <= _MOST_DECODE_TOKENS:
            tiles, iterations = tile.count(problem), tile.iterations(problem)
            for decode in splittings(tile, problem)[:ways]:
                yield cost.decode_time(decode, tiles, iterations, rates, streaming, sms), decode
        elif isinstance(tile, PrefillTile) and problem.m > _FEW_TOKENS:
            tiles, iterations = tile.count(problem), tile.iterations(problem)
            multicasts = tile.columns >= _NARROWEST_MULTICAST < problem.m and tile.pairs_up(problem) and sms % 2 == 0
            for prefill in schedules(tile, problem)[:ways]:
                time = cost.prefill_time(prefill, tiles, iterations, rates, streaming, sms)
                yield time, prefill
                if multicasts:
                    paired = Prefill(tile, prefill.blocks, prefill.split, multicast=True)
                    yield cost.with_multicast(time), paired


@dataclass(frozen=True)
class _Bucket:
    """All problems that agree in `m`, `traits` and `rest` have the same ranking. `problem` is any one of them."""

    m: int
    traits: Traits
    rest: Hashable
    problem: GemmProblem = field(compare=False)


@lru_cache(maxsize=8192)
def _ranked(bucket: _Bucket) -> tuple[Config, ...]:
    times = modelled(replace(bucket.problem, m=bucket.m), bucket.traits)
    return tuple([config for _, config in sorted(times, key=itemgetter(0))])


def ranked(problem: GemmProblem, traits: Traits) -> tuple[Config, ...]:
    """A server meets a new M at almost every step, so those that the tiles cover alike share one ranking."""
    step = 8 if problem.m <= 128 else 16
    sizes = (problem.batch, problem.w.data.shape[0], problem.n, problem.k)
    rest = (sizes, problem.target, problem.features, problem.scheduler)
    return _ranked(_Bucket(ceil_div(problem.m, step) * step, traits, rest, problem))
