"""A model of each config's time in microseconds. It only has to rank them.

`rates.json` holds its constants for each family of modes, fitted to H100 timings by
`benchmarks.hopper_fit`. A name that ends in a number is for tiles of that many columns.
"""

import json
import math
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
    return math.pow(first**6 + second**6, 1 / 6)


def _memory_time(problem: GemmProblem, mode: Mode) -> float:
    weights = problem.w.data.shape[0] * problem.n * problem.k * mode.left_step_bytes / STEP
    return weights / _MEMORY_BYTES_PER_MICROSECOND


def _absent_rows(problem: GemmProblem, mode: Mode, config: Decode) -> float:
    """Thousands of 128-byte rows past M that TMA fills, if M is less than a tile. The whole card shares that work."""
    rows = max(0, config.tile.tokens - problem.m) * config.tile.count(problem) * mode.right_bytes
    return rows * ceil_div(problem.k, STEP) / 1000


def _decode(problem: GemmProblem, mode: Mode, config: Decode, rates: Rates) -> float:
    tile, blocks = config.tile, config.tile.count(problem) * config.splits
    columns, each = tile.columns, ceil_div(blocks, problem.processors)
    fit = SHARED_BYTES // (tile.stages * tile.steps * stage_bytes(mode, STRIP, columns))
    waves = ceil_div(each, min(fit, _MOST_RESIDENT))
    steps = ceil_div(tile.groups(problem), config.splits) * tile.steps
    alone = rates[f"alone{columns}"] + rates["stage"] / tile.steps + rates["latency"] / ((tile.stages - 1) * tile.steps)
    crowded = rates[f"crowded{columns}"] * (each + rates["spread"] * blocks / problem.processors)
    filling = _absent_rows(problem, mode, config) * rates["absent"]
    memory = _memory_time(problem, mode) * rates["memory"]
    loop = _overlapped(_overlapped(steps * waves * alone, steps * crowded + filling), memory)
    store = each * columns * rates["store_swapped" if tile.swapped else "store"]
    handoff = rates["handoff"] + columns * (rates["handoff_column"] * each + rates["handoff_part"] * config.splits)
    return rates["start"] + waves * rates["wave"] + store + loop + handoff * (config.splits > 1)


def _prefill(problem: GemmProblem, mode: Mode, config: Prefill, rates: Rates) -> float:
    tile = config.tile
    whole = ceil_div(tile.count(problem) - config.split, config.blocks)
    shared = ceil_div(config.split * tile.groups(problem), config.blocks)
    # Blocks that are at different K no longer share their reads of the L2, and a busier card clocks lower.
    uneven = config.blocks % max(config.split, 1) != 0
    apart = 1 + rates[f"apart{tile.columns}"] * uneven
    drifting = rates["drift"] * min(whole, 1) * (0 < config.split < config.blocks)
    busy = 1 + rates["busy"] * min(1, tile.count(problem) / max(whole, 1) / problem.processors + (config.split > 0))
    step = rates[f"{tile.loop}{tile.columns}"] * busy
    loading = _memory_time(problem, mode) * rates["streaming"]
    loop = _overlapped(((whole + drifting) * tile.groups(problem) + shared * apart) * tile.steps * step, loading)
    stores = (whole + ceil_div(config.split, config.blocks)) * rates[f"epilogue{tile.columns}"]
    parts = ceil_div(config.blocks, config.split) if config.split else 0
    join = rates["join"] + rates["join_part"] * parts + rates["join_uneven"] * uneven
    return rates["launch"] + loop + stores + (parts > 0) * tile.columns * join


def microseconds(problem: GemmProblem, mode: Mode, config: Config, rates: Rates) -> float:
    return (
        _decode(problem, mode, config, rates) if isinstance(config, Decode) else _prefill(problem, mode, config, rates)
    )
