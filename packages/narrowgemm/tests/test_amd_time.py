"""The AMD time model ranks as the hardware's limits say it must."""

import pytest

from narrowgemm.backend.amd_time import RATES, Tiling, Work, microseconds

EACH_TARGET = pytest.mark.parametrize("rates", RATES.values(), ids=RATES)


@EACH_TARGET
def test_no_tile_beats_the_memory_or_the_matrix_units(rates):
    for work in (Work(1, 1, 16384, 16384), Work(1, 8192, 8192, 8192), Work(64, 3, 4096, 2880, w_size=0.5)):
        reading = work.matrices * work.n * work.k * work.w_size / rates.memory
        multiplying = 2 * work.matrices * work.m * work.n * work.k / (work.compute_units * rates.operations)
        for tiling in (Tiling(16, 64, 512), Tiling(128, 128, 128, splits=4), Tiling(256, 256, 128)):
            assert microseconds(rates, work, tiling) > rates.launch + max(reading, multiplying)


@EACH_TARGET
def test_a_split_pays_only_where_few_tiles_have_a_long_k(rates):
    whole, split = Tiling(16, 64, 512), Tiling(16, 64, 512, splits=8)
    for work, faster in ((Work(1, 8, 256, 65536), split), (Work(1, 8, 16384, 4096), whole)):
        assert min((whole, split), key=lambda tiling: microseconds(rates, work, tiling)) == faster
