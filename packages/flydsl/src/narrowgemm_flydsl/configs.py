"""The shipped configs, and their order for a problem."""

from dataclasses import replace
from functools import cache

from narrowgemm.backend import GemmProblem
from narrowgemm.backend.amd_time import RATES, Tiling, Work, microseconds
from narrowgemm_formats import ceil_div

from .geometry import output_tiles, reads_plain_scales, split_of
from .variants import LDS_BYTES, Config, Pair, is_mx

_SPLITS = (2, 4, 8, 16)
_INVARIANT_K = 256
_LDS_RATE = 300e3  # bytes per microsecond: 128 to a clock, the slower of gfx950's reads and writes

_GFX950 = (
    Config(32, 64, 256, 1, 2, 4),
    Config(32, 128, 256, 1, 4, 4),
    Config(32, 128, 256, 1, 1, 2, waves_k=4),
    Config(64, 96, 256, 1, 1, 2, waves_k=4),
    Config(64, 128, 256, 1, 4, 4),
    Config(64, 128, 256, 1, 1, 2, waves_k=4),
    Config(128, 128, 256, 1, 4, 4),
    Config(128, 192, 256, 1, 2, 2, waves_k=2),
    Config(128, 256, 256, 1, 4, 2),
)
_GFX950_A8 = (
    *_GFX950,
    Config(32, 32, 256, 1, 1, 3, waves_k=4),
    Config(32, 64, 256, 1, 1, 3, waves_k=4),
    Config(64, 192, 256, 1, 2, 2, waves_k=2),
    Config(192, 256, 256, 1, 4, 2),  # 256 rows make the compiler move accumulators between registers inside the loop
)
_GFX950_A4 = (
    *_GFX950,
    Config(32, 32, 256, 1, 1, 4, waves_k=4),
    Config(32, 64, 256, 1, 1, 4, waves_k=4),
    Config(256, 256, 256, 1, 4, 4),
    Config(256, 256, 256, 1, 4, 2),
)
_GFX1250_W4 = (
    Config(32, 128, 512, 1, 4, 4),
    Config(64, 64, 512, 2, 2, 4),
    Config(64, 128, 512, 2, 2, 4),
    Config(128, 128, 256, 2, 2, 4),
    Config(128, 192, 256, 2, 2, 4),
    Config(128, 256, 256, 2, 2, 4),
)
_GFX1250_A8W4 = (*_GFX1250_W4, Config(64, 192, 256, 2, 2, 4), Config(256, 256, 256, 2, 2, 3))
_GFX1250_A4W4 = (*_GFX1250_W4, Config(192, 256, 256, 2, 2, 4), Config(256, 256, 256, 2, 2, 4))
_GFX1250_W8 = (
    Config(16, 64, 512, 1, 4, 4),
    Config(32, 32, 512, 2, 2, 4),
    Config(32, 64, 512, 1, 4, 4),
    Config(32, 128, 256, 1, 4, 4),
    Config(64, 64, 512, 2, 2, 4),
    Config(64, 96, 256, 2, 2, 4),
    Config(96, 128, 256, 2, 2, 4),
    Config(128, 64, 256, 2, 2, 4),
    Config(128, 128, 256, 2, 2, 4),
    Config(128, 192, 128, 2, 2, 4),
    Config(160, 256, 128, 2, 2, 4),
    Config(256, 128, 128, 2, 2, 4),
    Config(256, 192, 128, 2, 2, 4),
    Config(256, 224, 128, 2, 2, 4),
    Config(256, 256, 128, 2, 2, 4),
)


def shipped(pair: Pair) -> list[Config]:
    """Every config that is compiled. The number of splits is a run-time argument."""
    if pair.target == "gfx950":
        return list(_GFX950_A4 if pair.a.per_byte == 2 else _GFX950_A8)
    if is_mx(pair.w):
        return list(_GFX1250_A4W4 if pair.a.per_byte == 2 else _GFX1250_A8W4)
    # The model cannot tell the two paths apart. Tall tiles take TDM first, which frees a register for each fragment.
    twins = [(config, _changed(config, row_scales="tdm")) for config in _GFX1250_W8]
    return [config for both in twins for config in (reversed(both) if both[0].m >= 128 else both)]


_changed = cache(replace)


def _legal(pair: Pair, problem: GemmProblem) -> list[Config]:
    unsplit = shipped(pair)
    if problem.batch_invariant:  # a ragged tile is summed first, so these are the configs with one order of summation
        return [
            config for config in unsplit if config.waves_k == 1 and problem.k % config.k == problem.k % _INVARIANT_K
        ]
    found: dict[tuple[Config, int], Config] = {}
    for config in unsplit:
        found[config, 1], most = config, 2 * problem.target.compute_units // output_tiles(problem, config)
        for split in [_changed(config, splits=splits) for splits in _SPLITS if splits <= most]:
            found.setdefault((config, split_of(problem.k, split)[0]), split)
    return list(found.values())


def modelled_time(pair: Pair, problem: GemmProblem, config: Config, work: Work) -> float:
    """The shared model's microseconds, and what it leaves out of these kernels."""
    rates, (splits, tiles) = RATES[pair.target], split_of(problem.k, config)
    staged_bytes = config.m * work.a_size + config.n * work.w_size * (pair.target == "gfx1250")
    resident = int(LDS_BYTES[pair.target] / (config.waves_k * config.buffers * config.k * staged_bytes + 1))
    time = microseconds(rates, work, Tiling(config.m, config.n, config.k * config.waves_k, splits, resident))
    if problem.a.layout != pair.a_layout and not reads_plain_scales(problem, config):
        time += rates.launch
    if pair.target == "gfx950":
        # Its loop is unrolled over the buffers, and multiplies zeros to the end of its last trip.
        idle_k = -ceil_div(tiles, config.waves_k) % config.buffers * config.k * config.waves_k
        exchanged = 8 * config.waves_k * (config.waves_k > 1)  # bytes that each output passes through LDS
        each = 2 * idle_k * max(work.a_size, work.w_size) / rates.operations + exchanged / _LDS_RATE
        time += ceil_div(splits * output_tiles(problem, config), work.compute_units) * config.m * config.n * each
    return time


def ranked(pair: Pair, problem: GemmProblem) -> list[Config]:
    """The legal configs, fastest first in the model."""
    work = Work.of(problem)
    return sorted(_legal(pair, problem), key=lambda config: modelled_time(pair, problem, config, work))
