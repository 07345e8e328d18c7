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


def _overlapped(first: float, second: float) -> float:
    """Two limits that nearly meet cost more than the greater."""
    combined: float = (first**6 + second**6) ** (1 / 6)
    return combined


def _memory_time(problem: GemmProblem, mode: Mode) -> float:
    weights = problem.w.data.shape[0] * problem.n * problem.k * mode.left_step_bytes / STEP
    return weights / _MEMORY_BYTES_PER_MICROSECOND


def _decode(problem: GemmProblem, mode: Mode, config: Decode, rates: Rates) -> float:
    tile, blocks = config.tile, config.tile.count(problem) * config.splits
    columns, each, name = (
        tile.columns,
        ceil_div(blocks, problem.processors),
        f"{tile.columns}x{tile.steps}x{tile.stages}",
    )
    fit = SHARED_BYTES // (tile.stages * tile.steps * stage_bytes(mode, STRIP, columns))
    waves = ceil_div(each, min(fit, _MOST_RESIDENT))
    steps = ceil_div(tile.groups(problem), config.splits) * tile.steps
    absent = (
        max(0, tile.tokens * (tile.eighths(problem) or 8) // 8 - problem.m) * mode.right_bytes
    )  # lines that TMA fills
    alone = _overlapped(rates[f"alone{name}"], absent * rates["absent_alone"])
    # A block that starts early can land beside another while a processor stays empty.
    doubled = rates["doubled"] * (fit > each) * blocks / problem.processors / each
    crowded = rates[f"crowded{name}"] * (each + doubled + rates["spread"] * blocks / problem.processors)
    filling = absent * (each * rates["absent_each"] + blocks / problem.processors * rates["absent_all"])
    memory = _memory_time(problem, mode) * rates["memory"]
    loop = _overlapped(_overlapped(steps * waves * alone, steps * (crowded + filling)), memory)
    store = each * columns * rates["store_swapped" if tile.swapped else "store"]
    handoff = rates["handoff"] + columns * (rates["handoff_column"] * each + rates["handoff_part"] * config.splits)
    return rates[f"start{name}"] + waves * rates["wave"] + store + loop + handoff * (config.splits > 1)


def _prefill(problem: GemmProblem, mode: Mode, config: Prefill, rates: Rates) -> float:
    tile = config.tile
    whole = ceil_div(tile.count(problem) - config.split, config.blocks)
    shared = ceil_div(config.split * tile.groups(problem), config.blocks)
    # Blocks that are at different K no longer share their reads of the L2, and a busier card clocks lower.
    uneven = config.blocks % max(config.split, 1) != 0
    footprint = min(config.split, config.blocks) * problem.k / STEP * stage_bytes(mode, 2 * STRIP, tile.columns)
    spilled = min(2, footprint / _L2_BYTES / 8) * (1 + (config.split > config.blocks))
    apart = 1 + (rates[f"apart{tile.columns}"] + rates["apart_spilled"] * spilled**2) * uneven
    drifting = rates["drift"] * min(whole, 1) * (0 < config.split < config.blocks)
    busy = 1 + rates["busy"] * min(1, tile.count(problem) / max(whole, 1) / problem.processors + (config.split > 0))
    step = rates[f"{tile.loop}{tile.columns}"] * busy
    loading = _memory_time(problem, mode) * rates["streaming"]
    loop = _overlapped(((whole + drifting) * tile.groups(problem) + shared * apart) * tile.steps * step, loading)
    stores = (whole + ceil_div(config.split, config.blocks)) * rates[f"epilogue{tile.columns}"]
    parts = ceil_div(config.blocks, config.split) if config.split else 0
    join = rates["join"] + rates["join_part"] * parts + rates["join_uneven"] * uneven
    meeting = rates["meeting"] + rates["uneven"] * uneven
    return rates["launch"] + loop + stores + (parts > 0) * (meeting + tile.columns * join)


def microseconds(problem: GemmProblem, mode: Mode, config: Config, rates: Rates) -> float:
    return (
        _decode(problem, mode, config, rates) if isinstance(config, Decode) else _prefill(problem, mode, config, rates)
    )
