"""Adding the accumulators of a workgroup's partitions of K, in a fixed order, through LDS."""

import operator
from functools import reduce

import flydsl.expr as fx

from ..device.memory import lds_load, lds_store
from ..device.tracing import Value
from ..device.work import Work
from ..variants import CHUNK, FRAGMENT, Config

_FRAGMENT_BYTES = 4 * FRAGMENT * FRAGMENT


def _row_bytes(config: Config) -> int:
    """Of a wave's row of fragments."""
    return config.wave_n // FRAGMENT * _FRAGMENT_BYTES


def _wave_bytes(config: Config) -> int:
    return min(config.waves_k, config.m // FRAGMENT) * _row_bytes(config)


def exchange_bytes(config: Config) -> int:
    return config.waves * _wave_bytes(config) if config.waves_k > 1 else 0


def added(work: Work, acc: list[list[Value]]) -> list[list[Value]]:
    """The accumulators of `work.stored_rows()`. In each round every wave writes a row of fragments for each partition.

    They take the place of the pipelines, so the wave's copies into those must have landed.
    """
    config, finished = work.variant.config, []
    mine, partition_bytes = (
        work.wave * _wave_bytes(config) + work.lane * CHUNK,
        config.partition_waves * _wave_bytes(config),
    )
    for first in range(0, len(acc), config.waves_k):
        rows = acc[first : first + config.waves_k]
        fx.barrier()
        for index, fragment in enumerate(fragment for row in rows for fragment in row):
            lds_store(mine + work.partition * partition_bytes, index * _FRAGMENT_BYTES, fragment)
        fx.barrier()
        row = mine + work.partition % len(rows) * _row_bytes(config)
        sources = [row + partition * partition_bytes for partition in range(config.waves_k)]
        offsets = range(0, _row_bytes(config), _FRAGMENT_BYTES)
        finished.append(
            [reduce(operator.add, [lds_load(at, offset, fx.Float32, 4) for at in sources]) for offset in offsets]
        )
    return finished
