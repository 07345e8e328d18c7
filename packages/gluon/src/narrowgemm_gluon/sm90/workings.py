"""What a config does with a problem, in the numbers that the cost model reads. Counts and sizes are logarithms."""

from collections.abc import Sequence
from itertools import count
from math import gcd, log2
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div

from .card import clusters_held
from .configs import Config, Decode, Prefill
from .tiles import SHARED_BYTES, stage_bytes
from .traits import K_TILE, WARPGROUP_ROWS, Scaling, Traits

Floats = NDArray[np.float64]

_DECODE_FEATURES, _PREFILL_FEATURES = 36, 28
_MEMORY_BYTES_PER_MICROSECOND = 3.0e6
_STEP_COLUMNS_PER_MICROSECOND = 800  # of one warpgroup's wgmmas on 8-bit operands
_LAUNCH_MICROSECONDS = 3
_MOST_RESIDENT = 4  # blocks of one warpgroup that a processor's registers hold
_BANK_PERIOD = 4096  # strides that share more factors with this meet in fewer banks


class _Workings(NamedTuple):
    """`rough` is a time in microseconds that has the right growth, and `features` are what corrects it."""

    rough: float
    features: list[float]


def _which(value: object, *among: object) -> list[float]:
    return [value == candidate for candidate in among]


def _scaling(scaling: Scaling) -> list[float]:
    return [
        *_which(scaling.place, "epilogue", "mainloop", "folded"),
        scaling.block == 1,
        scaling.stored_as == "float32",
    ]


def _streaming(problem: GemmProblem, traits: Traits) -> float:
    """Microseconds to read the weight from memory."""
    return problem.w.data.shape[0] * problem.n * problem.k * traits.a_row_bytes / K_TILE / _MEMORY_BYTES_PER_MICROSECOND


def _shared(problem: GemmProblem, traits: Traits) -> list[float]:
    m, n, k, copied = problem.m, problem.n * problem.batch, problem.k, problem.a.element != traits.b_type
    return [
        *(*_which(traits.a_type, "e2m1", "int4"), traits.b_bytes, traits.b_type == "float16"),
        *(*_which(traits.accumulation, "promoted", "scaled"), *_scaling(traits.rows), *_scaling(traits.columns)),
        *(copied, problem.a.element == "e2m1", copied * log2(1 + m * k / 4096 / problem.target.compute_units)),
        *map(log2, (m, n, k, _streaming(problem, traits), gcd(k, _BANK_PERIOD), gcd(problem.n, _BANK_PERIOD))),
    ]


def _tiling(problem: GemmProblem, config: Config) -> list[float]:
    tile, across = config.tile, ceil_div(problem.m, config.tile.tokens)
    return [
        *(log2(tile.columns), log2(tile.k_tiles), log2(tile.stages), tile.swapped, log2(across), across == 1),
        *(problem.m / (across * tile.tokens), problem.k / (tile.iterations(problem) * tile.k_tiles * K_TILE)),
    ]


def _placement(problem: GemmProblem, config: Decode, fit: int) -> tuple[int, list[float]]:
    """How many blocks the fullest processor gets, where `fit` can be resident at once.

    With room to spare the next kernel's blocks start early, and one can land beside another while a processor stays
    empty. Clusters that only just fit are put out by whichever of another kernel's blocks still run.
    """
    blocks, size = config.tile.count(problem) * config.splits, config.splits if config.clustered else 1
    processors, clusters, mean = problem.target.compute_units, blocks // size, blocks / problem.target.compute_units
    depths = count(ceil_div(blocks, processors))
    each = next(depth for depth in depths if clusters_held(size, depth, processors) >= clusters)
    resident = max(1, clusters_held(size, fit, processors))
    strain, waves = clusters / clusters_held(size, each, processors), ceil_div(clusters, resident)
    return each, [
        *(log2(mean), log2(each), *_which(each, 1, 2, 3), *_which(fit, 1, 2, 3), fit > each, 2 * clusters > resident),
        *(log2(waves), waves == 1, clusters / (waves * resident), strain, max(0, strain - 0.85), mean / each),
    ]


def _decode(problem: GemmProblem, traits: Traits, config: Decode) -> _Workings:
    tile, splits, step_bytes = config.tile, config.splits, stage_bytes(traits, WARPGROUP_ROWS, config.tile.columns)
    fit = min(SHARED_BYTES // (tile.stages * tile.k_tiles * step_bytes), _MOST_RESIDENT)
    (each, placement), groups = _placement(problem, config, fit), ceil_div(tile.iterations(problem), splits)
    multiplying = each * groups * tile.k_tiles * max(64, tile.columns) * traits.b_bytes / _STEP_COLUMNS_PER_MICROSECOND
    streaming, through_l2 = (
        _streaming(problem, traits),
        tile.count(problem) * problem.k * step_bytes / problem.target.compute_units,
    )
    # TMA is slow to fill lines past M.
    absent = max(0, tile.tokens * (tile.eighths(problem, traits) or 8) // 8 - problem.m) * traits.b_bytes
    features = [
        *(*placement, *_which(tile.columns, 8, 16, 32, 64), log2(1 + absent)),
        *(log2(splits), config.clustered, splits == 1, *_which(splits * config.clustered, 2, 3, 4, 5, 6, 7)),
        *(log2(groups), tile.iterations(problem) / (groups * splits), min(1, tile.stages / groups)),
        *(
            min(1, config.prefetched / (groups * tile.k_tiles)),
            log2(multiplying / streaming),
            log2(through_l2 / streaming),
        ),
    ]
    return _Workings(_LAUNCH_MICROSECONDS + max(multiplying, streaming), features)


def _sharing(config: Prefill) -> list[float]:
    """Blocks that are at different K no longer share their reads of the L2."""
    parts = config.blocks / (config.split or config.blocks)
    phases = config.blocks // gcd(config.blocks, config.split)
    return [config.split > 0, parts < 1, log2(parts), parts % 1 == 0, abs(parts - round(parts)), log2(phases)]


def _prefill(problem: GemmProblem, traits: Traits, config: Prefill) -> _Workings:
    tile, tiles, groups = config.tile, config.tile.count(problem), config.tile.iterations(problem)
    whole, shared = ceil_div(tiles - config.split, config.blocks), ceil_div(config.split * groups, config.blocks)
    longest, step_bytes = whole * groups + shared, stage_bytes(traits, 2 * WARPGROUP_ROWS, tile.columns)
    multiplying = 2 * longest * tile.k_tiles * tile.columns * traits.b_bytes / _STEP_COLUMNS_PER_MICROSECOND
    streaming, jobs = _streaming(problem, traits), whole + ceil_div(config.split, config.blocks)
    features = [
        *(*_sharing(config), *_which(tile.columns, 64, 80, 96, 128, 144, 160, 192, 208)),
        *(*_which(tile.loop, "direct", "promoted", "turns", "leapfrog"), tile.staging_buffers / tile.epilogue_passes),
        *(
            log2(jobs),
            *_which(whole, 0, 1),
            shared / longest,
            tiles * groups / (longest * problem.target.compute_units),
        ),
        *(log2(longest * tile.k_tiles), log2(multiplying / streaming), log2(tiles / problem.target.compute_units)),
        log2(min(tiles, config.blocks) * problem.k * step_bytes),
    ]
    return _Workings(_LAUNCH_MICROSECONDS + max(multiplying, streaming), features)


def workings(problem: GemmProblem, traits: Traits, configs: Sequence[Config]) -> tuple[Floats, Floats]:
    """Each config's rough time, and its row of features. Those of the other pipeline are zero."""
    shared, roughs, rows = _shared(problem, traits), [], []
    for config in configs:
        if isinstance(config, Decode):
            rough, own = _decode(problem, traits, config)
            own = [True, *own] + [0] * _PREFILL_FEATURES
        else:
            rough, own = _prefill(problem, traits, config)
            own = [False] + [0] * _DECODE_FEATURES + own
        roughs.append(rough)
        rows.append(shared + _tiling(problem, config) + own)
    return np.array(roughs), np.array(rows)
