"""A model of each config's time in microseconds. It only has to rank them.

`rates.json` holds its constants for each family of modes, fitted to H100 timings by
`benchmarks.hopper_fit`. A name that ends in numbers is for one tile. The fit passes arrays of trial values for them.
"""

import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from itertools import count
from typing import NamedTuple

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div

from .card import clusters_held
from .configs import Config, Decode, Prefill
from .modes import Mode
from .strips import STEP, STRIP
from .tiles import SHARED_BYTES, stage_bytes

Rates = Mapping[str, float]

_MEMORY_BYTES_PER_MICROSECOND = 3.0e6
_L2_BYTES = 50e6
_MOST_RESIDENT = 4  # blocks of one warpgroup that a processor's registers hold
_STRAINED = 0.9


def family(problem: GemmProblem, mode: Mode) -> str:
    if mode.left_is_direct and mode.columns.place == mode.rows.place == "step" and not mode.rows.spanned:
        return "plain8_grouped"
    if mode.right_bytes == 1:
        summing = {"stepwise": "_scaled", "direct": "_integer", "short": ""}[mode.summing]
        return ("packed8" if mode.packed else "plain8") + summing
    if mode.summing == "stepwise":
        return "folded16" if mode.rows.place == "folded" else "scaled16"
    return "direct16" if problem.a.element == mode.right else "widened16"


@cache
def fitted_rates(family: str) -> Rates:
    rates: Rates = json.loads(files(__package__).joinpath("rates.json").read_text())[family]
    return rates


def _overlapped(*limits: float, sharpness: float = 6) -> float:
    """Limits that nearly meet cost more than the greatest."""
    combined: float = sum(limit**sharpness for limit in limits) ** (1 / sharpness)
    return combined


def _memory_time(problem: GemmProblem, mode: Mode) -> float:
    weights = problem.w.data.shape[0] * problem.n * problem.k * mode.left_step_bytes / STEP
    return weights / _MEMORY_BYTES_PER_MICROSECOND


class _Placement(NamedTuple):
    """Blocks to a processor: on average, on the fullest, and as many as fit at once."""

    mean: float
    each: int
    fit: int
    waves: int
    strain: float


def _place(problem: GemmProblem, mode: Mode, config: Decode) -> _Placement:
    """`strain` is the share that the launch takes of the clusters that fit `each` deep, or 0 if any pair will do."""
    tile, processors = config.tile, problem.processors
    blocks, size = tile.count(problem) * config.splits, config.splits if config.clustered else 1
    fit = min(SHARED_BYTES // (tile.stages * tile.steps * stage_bytes(mode, STRIP, tile.columns)), _MOST_RESIDENT)
    clusters, depths = blocks // size, count(ceil_div(blocks, processors))
    each = next(depth for depth in depths if clusters_held(size, depth, processors) >= clusters)
    waves = ceil_div(clusters, max(1, clusters_held(size, fit, processors)))
    strain = clusters / clusters_held(size, each, processors) * (size > 2)
    return _Placement(blocks / processors, each, fit, waves, strain)


def _decode_loop(problem: GemmProblem, mode: Mode, config: Decode, placement: _Placement, rates: Rates) -> float:
    tile, (mean, each, fit, waves, _) = config.tile, placement
    name, step_bytes = f"{tile.columns}x{tile.steps}", stage_bytes(mode, STRIP, tile.columns)
    steps = ceil_div(tile.groups(problem), config.splits) * tile.steps
    # TMA is slow to fill lines past M, and steps past K.
    absent = max(0, tile.tokens * (tile.eighths(problem, mode) or 8) // 8 - problem.m) * mode.right_bytes
    overhang = (tile.groups(problem) * tile.steps - problem.k / STEP) * mean / config.splits
    alone = rates[f"alone{name}"] + absent * rates["absent_alone"]
    alone += rates["shallow"] * (tile.stages == 2) * step_bytes / 1e4
    # With room to spare, blocks start early, and one can land beside another while a processor stays empty.
    crowded = rates[f"crowded{name}"] * (each + rates["doubled"] * (fit > each) * mean / each + rates["spread"] * mean)
    working = steps * _overlapped(waves * alone, crowded + absent * mean * rates["absent"])
    # Neighbouring tiles along M read the same weights together. A cluster puts other parts of K between them.
    unshared = config.clustered and problem.m > tile.tokens
    through_l2 = mean * problem.k / config.splits * step_bytes / 1e7 * (rates["l2"] + rates["unshared"] * unshared)
    last_wave_gap = (waves > 1) * max(0, waves * fit / mean - 1)
    memory = _memory_time(problem, mode) * rates["memory"] * (1 + rates["tail"] * last_wave_gap)
    return _overlapped(working, through_l2, memory, sharpness=rates["sharpness"]) + overhang * rates["overhang"]


def _decode(problem: GemmProblem, mode: Mode, config: Decode, rates: Rates) -> float:
    tile, placement = config.tile, _place(problem, mode, config)
    mean, each, fit, waves, strain = placement
    loop = _decode_loop(problem, mode, config, placement, rates)
    start = rates[f"start{tile.columns}x{tile.steps}"] + rates["wave"] * (waves - 1)
    # The next kernel's blocks start early only in the room that these leave.
    start += rates["late"] * (fit <= each) + rates["half_late"] * (2 * mean > fit)
    store = each * tile.columns * rates["store_swapped" if tile.swapped else "store"]
    if config.splits == 1:
        return start + loop + store
    way = "cluster" if config.clustered else "handoff"
    meeting = rates[way] + tile.columns * each * rates[f"{way}_column"]
    meeting += config.splits * (rates["member"] if config.clustered else tile.columns * rates["handoff_part"])
    # Clusters that only just fit are put out by whichever of another kernel's blocks still run.
    if strain > _STRAINED and fit > each:
        meeting += loop * rates["doubling"]
    elif strain > _STRAINED and fit > 1:
        meeting += (rates["evicted"] + loop * rates["queueing"]) * (strain - _STRAINED) / (1 - _STRAINED)
    return start + loop + store + meeting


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
