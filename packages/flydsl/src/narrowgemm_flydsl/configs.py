"""The shipped configs, and their order for a problem."""

from dataclasses import replace

from narrowgemm.backend import GemmProblem

from .cost import microseconds
from .geometry import output_tiles, split_of
from .gfx1250 import table
from .variants import Config, Pair, is_mx

_SPLITS = (1, 2, 4, 8, 16)
_INVARIANT_K = 256

_GFX950 = (
    Config(32, 64, 256, 1, 2, 4),
    Config(32, 128, 256, 1, 4, 4),
    Config(64, 128, 256, 1, 4, 4),
    Config(128, 128, 256, 1, 4, 4),
    Config(128, 256, 256, 1, 4, 2),
)
# With 8-bit activations, 256 rows make the compiler move sums between registers inside the loop.
_GFX950_A8 = (*_GFX950, Config(192, 256, 256, 1, 4, 2))
_GFX950_A4 = (*_GFX950, Config(256, 256, 256, 1, 4, 2), Config(256, 256, 256, 1, 4, 4))
_GFX1250_W4 = (
    Config(32, 128, 512, 1, 4, 4),
    Config(64, 64, 512, 2, 2, 4),
    Config(128, 128, 256, 2, 2, 4),
    Config(128, 256, 256, 2, 2, 4),
)
_GFX1250_A8W4 = (*_GFX1250_W4, Config(256, 256, 256, 2, 2, 3))
_GFX1250_A4W4 = (*_GFX1250_W4, Config(256, 256, 256, 2, 2, 4))
_GFX1250_W8 = (
    Config(16, 64, 512, 1, 4, 4),
    Config(32, 32, 512, 2, 2, 4),
    Config(32, 128, 256, 1, 4, 4),
    Config(64, 64, 512, 2, 2, 4),
    Config(64, 96, 256, 2, 2, 4),
    Config(128, 64, 256, 2, 2, 4),
    Config(128, 128, 256, 2, 2, 4),
    Config(128, 192, 128, 2, 2, 4),
    Config(256, 128, 128, 2, 2, 4),
    Config(256, 192, 128, 2, 2, 4),
    Config(256, 256, 128, 2, 2, 4),
)


def shipped(pair: Pair) -> list[Config]:
    """Every config that is compiled. The number of splits is a run-time argument."""
    if pair.target == "gfx950":
        return list(_GFX950_A4 if pair.a.per_byte == 2 else _GFX950_A8)
    if is_mx(pair.w):
        return list(_GFX1250_A4W4 if pair.a.per_byte == 2 else _GFX1250_A8W4)
    # The model cannot tell the two paths apart. Tall tiles take TDM first, which frees a register for each fragment.
    twins = [(config, replace(config, row_scales="tdm")) for config in _GFX1250_W8]
    return [config for both in twins for config in (reversed(both) if both[0].m >= 128 else both)]


def _legal(pair: Pair, problem: GemmProblem) -> list[Config]:
    unsplit = shipped(pair)
    if problem.batch_invariant:  # a ragged tile is summed first, so these are the configs with one order of summation
        return [config for config in unsplit if problem.k % config.k == problem.k % _INVARIANT_K]
    found: dict[tuple[Config, int], Config] = {}
    for config in unsplit:
        for splits in _SPLITS:
            if splits == 1 or splits * output_tiles(problem, config) <= 2 * problem.target.compute_units:
                split = replace(config, splits=splits)
                found.setdefault((config, split_of(problem.k, split)[0]), split)
    return list(found.values())


def modelled(pair: Pair, problem: GemmProblem) -> list[Config]:
    """The legal configs, fastest first by the cost model."""
    return sorted(_legal(pair, problem), key=lambda config: microseconds(pair, problem, config))


def ranked(pair: Pair, problem: GemmProblem) -> list[Config]:
    """As `modelled`, after the table's row for this shape if it has one and that config is legal."""
    has_table = pair.target == "gfx1250" and not is_mx(pair.w) and problem.batch == 1
    row = table.read().get((problem.m, problem.n, problem.k)) if has_table else None
    configs = modelled(pair, problem)
    return sorted(configs, key=lambda config: str(config) != row.config) if row else configs
