"""A cost model that ranks configs. Its figures are estimates, and none was measured with these kernels."""

from typing import NamedTuple

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div

from .geometry import output_tiles, split_of, stores_directly
from .variants import Config, Pair


class Card(NamedTuple):
    """Times are in microseconds and rates per microsecond. All but `memory` are for one compute unit."""

    launch: float
    latency: float  # of a tile's loads
    fetch: float  # bytes of operands
    store: float  # bytes of output
    memory: float  # bytes that the whole card moves
    operations: float  # with an 8-bit operand; two 4-bit ones double it


# gfx1250's launch, fetch, store and memory are fitted to the 48 times that AITER publishes for its own A8W8 kernel.
# gfx950's launch, memory and operations follow AITER's published times too. The rest are guesses.
CARDS = {
    "gfx950": Card(launch=3.0, latency=1.0, fetch=75e3, store=20e3, memory=5.5e6, operations=11e6),
    "gfx1250": Card(launch=2.1, latency=1.0, fetch=130e3, store=22e3, memory=11.5e6, operations=30e6),
}
_EXPOSED = 0.1  # multiplying, fetching and waiting overlap, but for this share of the shorter two


def microseconds(pair: Pair, problem: GemmProblem, config: Config) -> float:
    """Workgroups run in rounds of one to a unit, unless memory is slower. Split sums pay for a second launch."""
    card, a_size, w_size = CARDS[pair.target], 1 / pair.a.per_byte, 1 / pair.w.per_byte
    splits, tiles = split_of(problem.k, config)
    reduces = splits > 1 or not stores_directly(problem)
    out_size = 4 if reduces else problem.out.dtype.itemsize

    # gfx950's loop is unrolled over its buffers, and multiplies zeros to the end of its last trip.
    multiplied = ceil_div(tiles, config.buffers) * config.buffers if pair.target == "gfx950" else tiles
    matrix = multiplied * 2 * config.m * config.n * config.k * max(a_size, w_size) / card.operations
    fetch = tiles * config.k * (config.m * a_size + config.n * w_size) / card.fetch
    waiting = tiles * card.latency / (config.buffers - 1)
    store = min(config.m, problem.m) * config.n * out_size / card.store
    rounds = ceil_div(splits * output_tiles(problem, config), problem.target.compute_units)

    outputs = problem.batch * problem.m * problem.n
    traffic = problem.batch * problem.k * (problem.m * a_size + problem.n * w_size) + splits * outputs * out_size
    *hidden, longest = sorted((matrix, fetch, waiting))
    workgroup = longest + _EXPOSED * sum(hidden) + store
    main = max(rounds * workgroup, traffic / card.memory)
    reduction = card.launch + outputs * (4 * splits + problem.out.dtype.itemsize) / card.memory if reduces else 0
    return card.launch + main + reduction
