"""The order in which the Hopper kernels offer their configs."""

from dataclasses import replace
from importlib.resources import files
from unittest import mock

import pytest
import torch

from harness import gemm_problem
from harness.hopper import A8W4, MAIN_PAIRS
from narrowgemm._dispatch.tables import read_table
from narrowgemm.backend import Target, kernels
from narrowgemm_formats import ceil_div
from narrowgemm_gluon.sm90 import heuristics
from narrowgemm_gluon.sm90.configs import Decode, Prefill

EACH_MAIN_PAIR = pytest.mark.parametrize("pair", MAIN_PAIRS, ids=str)


def test_every_shipped_row_names_a_legal_config():
    rows, complaints = read_table(files("narrowgemm_gluon.sm90") / "tuned.csv")
    assert rows
    assert not complaints
    records = {kernel.name: kernel for kernel in kernels()}
    for row in (row for row in rows if row.key.kernel.startswith("gluon.") and not row.key.options):
        key, kernel = row.key, records[row.key.kernel]
        a = getattr(torch, key.activations, key.activations)
        problem = gemm_problem("sm90", a, key.weights, row.m, key.n, key.k, w_layout=key.layout)
        assert row.config in map(str, kernel.configs(problem)), row


@EACH_MAIN_PAIR
def test_few_tokens_take_a_narrow_decode_tile_and_many_a_wide_prefill_one(pair):
    few, many = (pair.kernel.configs(pair.problem(m, 8192, 8192))[0] for m in (4, 8192))
    assert isinstance(few, Decode)
    assert isinstance(many, Prefill)
    assert few.tile.columns <= 16
    assert many.tile.columns >= 128


@EACH_MAIN_PAIR
@pytest.mark.parametrize("sms", [78, 114, 132])
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [
        (1, 1 << 20, 8192, 8192),
        (1, 16, 1 << 19, 16384),
        (1, 1, 1024, 1 << 20),
        (1, 4096, 128, 1 << 18),
        (256, 8, 4096, 7168),
    ],
)
def test_far_from_the_fitted_sizes_the_choice_still_fills_the_gpu(pair, sms, batch, m, n, k):
    problem = replace(pair.problem(m, n, k), batch=batch, target=Target("sm90", sms))
    config = pair.kernel.configs(problem)[0]
    blocks = config.blocks if isinstance(config, Prefill) else config.tile.count(problem) * config.splits
    assert blocks >= 0.7 * sms


@EACH_MAIN_PAIR
def test_neighbouring_values_of_m_share_one_ranking(pair):
    heuristics._ranked.cache_clear()
    with mock.patch.object(heuristics, "modelled", side_effect=heuristics.modelled) as modelled:
        orders = {tuple(pair.kernel.configs(pair.problem(m, 7040, 3968))) for m in range(2001, 2017)}
    assert len(orders) == modelled.call_count == 1


def test_a_shared_ranking_splits_only_tiles_that_each_of_its_problems_has():
    for m in range(65, 700):
        problem = A8W4.problem(m, 1280, 4096)
        for config in A8W4.kernel.configs(problem):
            if isinstance(config, Prefill):
                assert replace(config, multicast=False) in heuristics.schedules(config.tile, problem)
                assert config.tile.pairs_up(problem) or not config.multicast
                assert config.split <= ceil_div(m, config.tile.columns) * 10


@pytest.mark.parametrize("option", ["fast_accum", "batch_invariant"])
def test_an_option_does_not_share_the_ranking_of_a_call_without_it(option):
    plain, other = (A8W4.kernel.configs(A8W4.problem(300, 4096, 4096, **{option: on})) for on in (False, True))
    assert not any(isinstance(config, Prefill) and config.tile.loop == "direct" for config in plain)
    assert set(plain) < set(other) if option == "fast_accum" else set(other) < set(plain)
