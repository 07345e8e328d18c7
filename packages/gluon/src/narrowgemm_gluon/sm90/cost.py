"""A model of each config's time in microseconds. It only has to rank them.

`rates.json` holds its constants for each family of modes, fitted to H100 timings by
`benchmarks.hopper_fit`. A name that ends in numbers is for one tile. The fit passes arrays of trial values for them.
"""

import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div

from .configs import Config, Decode, Prefill
from .modes import Mode
from .strips import STEP, STRIP
from .tiles import SHARED_BYTES, stage_bytes

Rates = Mapping[str, float]

_MEMORY_BYTES_PER_MICROSECOND = 3.0e6
_L2_BYTES = 50e6
_MOST_RESIDENT = 4  # blocks of one warpgroup that a processor's registers hold


def family(mode: Mode) -> str:
    if mode.right_bytes == 2:
        return "scaled16" if mode.summing == "stepwise" else "direct16"
    return ("packed8" if mode.packed else "plain8") + {"stepwise": "_scaled", "direct": "_integer", "short": ""}[
        mode.summing
    ]


@cache
def fitted_rates(family: str) -> Rates:
    rates: Rates = json.loads(files(__package__).joinpath("rates.json").read_text())[family]
    return rates


def _overlapped(*limits: float) -> float:
    """Limits that nearly meet cost more than the greatest."""
    combined: float = sum(limit**6 for limit in limits) ** (1 / 6)
    return combined


def _memory_time(problem: GemmProblem, mode: Mode) -> float:
    weights = problem.w.data.shape[0] * problem.n * problem.k * mode.left_step_bytes / STEP
    return weights / _MEMORY_BYTES_PER_MICROSECOND


def _decode(problem: GemmProblem, mode: Mode, config: Decode, rates: Rates) -> float:
    tile, blocks = config.tile, config.tile.count(problem) * config.splits
    columns, name = tile.columns, f"{tile.columns}x{tile.steps}x{tile.stages}"
    each, mean = ceil_div(blocks, problem.processors), blocks / problem.processors
    fit = min(SHARED_BYTES // (tile.stages * tile.steps * stage_bytes(mode, STRIP, columns)), _MOST_RESIDENT)
    waves, steps = ceil_div(each, fit), ceil_div(tile.groups(problem), config.splits) * tile.steps
    # TMA is slow to fill lines past M, and steps past K.
    absent = max(0, tile.tokens * (tile.eighths(problem, mode) or 8) // 8 - problem.m) * mode.right_bytes
    overhang = (tile.groups(problem) * tile.steps - problem.k / STEP) * mean / config.splits
    # With room to spare, blocks start early, and one can land beside another while a processor stays empty.
    early = fit > each
    crowded = rates[f"crowded{name}"] * (each + rates["doubled"] * early * mean / each + rates["spread"] * mean)
    working = steps * _overlapped(waves * rates[f"alone{name}"], crowded + absent * mean * rates["absent"])
    through_l2 = mean * problem.k / config.splits * stage_bytes(mode, STRIP, columns) / 1e7 * rates["l2"]
    loop = _overlapped(working, through_l2, _memory_time(problem, mode) * rates["memory"])
    start = rates[f"start{name}"] + rates["late"] * (not early) + rates["wave"] * (waves - 1)
    store = each * columns * rates["store_swapped" if tile.swapped else "store"]
    handoff = rates["handoff"] + columns * (rates["handoff_column"] * each + rates["handoff_part"] * config.splits)
    return (
        start
        + loop
        + overhang * rates["overhang"]
        + store
        + handoff * (config.splits > 1) * (0.4 if config.clustered else 1)
    )


def _prefill(problem: GemmProblem, mode: Mode, config: Prefill, rates: Rates) -> float:
    tile, step_bytes = config.tile, stage_bytes(mode, 2 * STRIP, config.tile.columns)
    whole = ceil_div(tile.count(problem) - config.split, config.blocks)
    shared = ceil_div(config.split * tile.groups(problem), config.blocks)
    active = min(1, (config.blocks if config.split else tile.count(problem) / whole) / problem.processors)
    # A busier card clocks lower. Weights that few tiles share come from memory, with only the ring to hide the wait.
    multiplying = rates[f"{tile.loop}{tile.columns}"] * (1 + rates["busy"] * active)
    waiting = rates["latency"] / tile.stages / ceil_div(problem.m, tile.tokens) ** 0.25
    step = _overlapped(multiplying, waiting, rates["stage"] * active * step_bytes / 1e5)
    # Blocks that are at different K no longer share their reads of the L2, least of all where those overflow it.
    uneven = config.blocks % max(config.split, 1) != 0
    overflow = min(2, min(config.split, config.blocks) * problem.k / STEP * step_bytes / _L2_BYTES / 8)
    overflow *= 1 + (config.split > config.blocks)
    apart = 1 + (rates[f"apart{tile.columns}"] + rates["apart_overflowing"] * overflow**2) * uneven
    drifting = rates["drift"] * min(whole, 1) * (0 < config.split < config.blocks)
    steps = ((whole + drifting) * tile.groups(problem) + shared * apart) * tile.steps
    # Then each tile along M may also read its weights from memory anew.
    streaming = _memory_time(problem, mode)
    evicted = uneven * min(
        1, streaming * _MEMORY_BYTES_PER_MICROSECOND * config.split / tile.count(problem) / _L2_BYTES
    )
    rereads = evicted * min(2, ceil_div(problem.m, tile.tokens) - 1) * rates["reread"]
    loop = _overlapped(steps * step, streaming * (rates["streaming"] + rereads))
    stores = (whole + ceil_div(config.split, config.blocks)) * rates[f"epilogue{tile.columns}"]
    parts = ceil_div(config.blocks, config.split) if config.split else 0
    join = rates["join"] + rates["join_part"] * parts + rates["join_uneven"] * uneven
    meeting = rates["meeting"] + rates["uneven"] * uneven
    return rates["launch"] + loop + stores + (parts > 0) * (meeting + tile.columns * join)


def microseconds(problem: GemmProblem, mode: Mode, config: Config, rates: Rates) -> float:
    return (
        _decode(problem, mode, config, rates) if isinstance(config, Decode) else _prefill(problem, mode, config, rates)
    )
