"""The legal configs for a problem, in the order of their modelled time."""

from collections.abc import Iterator

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div

from .card import LARGEST_CLUSTER, clusters_held
from .configs import Config, Decode, DecodeTile, Prefill, PrefillTile
from .cost import fastest_first, fitted_network
from .tiles import decode_tiles, prefill_tiles
from .traits import WARPGROUP_ROWS, Traits

_PREFETCH_BYTES = 5_000_000  # what memory delivers between one kernel's last load and the next one's first
_MOST_HANDED_OVER = 512  # columns that the last block of a decode tile adds up, over all its parts
_FEW_TOKENS = 64
_MOST_DECODE_TOKENS = 512
_PROMOTION_STEPS = 4


def splittings(tile: DecodeTile, problem: GemmProblem, traits: Traits) -> list[Decode]:
    """K whole, and in as many parts as fill the card once, twice and three times. Clusters fill it less fully."""
    tiles, groups, ways = tile.count(problem), tile.iterations(problem), {(1, False)}
    for fills in (1, 2, 3):
        sizes = range(2, min(groups, LARGEST_CLUSTER) + 1)
        size = max(
            (size for size in sizes if clusters_held(size, fills, problem.target.compute_units) >= tiles), default=1
        )
        apart = min(groups, _MOST_HANDED_OVER // tile.columns, 16, fills * problem.target.compute_units // tiles)
        ways |= {(size, size > 1), (apart, False) if apart > size else (1, False)}
    step_bytes = problem.batch * ceil_div(problem.n, WARPGROUP_ROWS) * WARPGROUP_ROWS * traits.a_row_bytes
    return [
        Decode(tile, count, max(1, _PREFETCH_BYTES // (count * step_bytes)), clustered=clustered)
        for count, clustered in sorted(ways)
    ]


def schedules(tile: PrefillTile, problem: GemmProblem) -> list[Prefill]:
    """Whole tiles; the last wave's shared out by K; and either even parts of each, or the last two waves'."""
    tiles, groups, processors = tile.count(problem), tile.iterations(problem), problem.target.compute_units
    rest = tiles % processors
    splits = {
        (processors, rest),
        (processors // tiles * tiles, tiles) if tiles < processors else (processors, rest + processors),
    }
    useful = [(blocks, split) for blocks, split in sorted(splits) if split % blocks and split * groups >= blocks]
    return [Prefill(tile, min(tiles, processors)), *(Prefill(tile, *schedule) for schedule in useful)]


def _keeps_bits(tile: DecodeTile | PrefillTile, traits: Traits) -> bool:
    """Whether the tile rounds as every other such tile does, given that K is not split."""
    if traits.accumulation == "scaled":
        return True
    promoted = isinstance(tile, DecodeTile) or tile.loop == "promoted"
    return not tile.swapped and (traits.accumulation == "direct" or (promoted and tile.k_tiles == _PROMOTION_STEPS))


def legal(problem: GemmProblem, traits: Traits) -> Iterator[Config]:
    invariant = problem.batch_invariant
    for narrow in decode_tiles(traits) if problem.m <= _MOST_DECODE_TOKENS else ():
        if not invariant or _keeps_bits(narrow, traits):
            yield from splittings(narrow, problem, traits)[: 1 if invariant else None]
    for wide in prefill_tiles(traits) if problem.m > _FEW_TOKENS else ():
        precise = traits.accumulation != "promoted" or wide.loop != "direct"
        if _keeps_bits(wide, traits) if invariant else precise or problem.fast_accum:
            yield from schedules(wide, problem)[: 1 if invariant else None]


def ranked(problem: GemmProblem, traits: Traits) -> list[Config]:
    return fastest_first(problem, traits, list(legal(problem, traits)), fitted_network())
