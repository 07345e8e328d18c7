"""The Hopper cost model's choices, against the times that configs took on an H100."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from benchmarks.hopper_cases import FP8_TENSOR, MOST_REGRET, SHAPES, UNSEEN_SHAPES
from benchmarks.hopper_draws import PAIRS
from benchmarks.hopper_fit import divided, records_of, regrets
from benchmarks.hopper_training import fitted
from harness.hopper import MAIN_PAIRS
from narrowgemm.backend import Target
from narrowgemm_gluon.sm90.cost import Network, fitted_network
from narrowgemm_gluon.sm90.workings import workings


@pytest.fixture(scope="module")
def stored():
    return divided(records_of(Path(__file__).parents[3] / "reports" / "hopper_times.jsonl.xz"), every=8)


def test_the_fit_has_every_mode_and_none_of_the_reported_shapes(stored):
    drawn, _ = stored
    assert {case.mode for case in drawn} >= {pair.traits for pair in PAIRS.values()}
    assert {(case.problem.n, case.problem.k) for case in drawn}.isdisjoint({*SHAPES, *UNSEEN_SHAPES})


@pytest.mark.parametrize(("part", "count", "share"), [(0, 2000, 0.002), (1, 400, 0.01)], ids=["fitted", "unseen"])
def test_the_shipped_network_chooses_configs_near_the_fastest(stored, part, count, share):
    ratios = regrets(stored[part], fitted_network())
    assert len(ratios) > count
    assert ratios.mean() < 1.01
    assert (ratios > MOST_REGRET).mean() < share


@pytest.mark.parametrize(("m", "n", "k"), [(385, 5120, 8192), (769, 5120, 8192), (641, 6144, 4096)])
def test_tensor_scales_take_the_tile_that_measured_fastest(m, n, k):
    """The tile of 192 takes 1.18 to 1.26 times as long here."""
    pair = PAIRS[FP8_TENSOR.formats]
    assert pair.kernel.configs(pair.problem(m, n, k))[0].tile.columns == 144


@pytest.mark.parametrize("pair", MAIN_PAIRS, ids=str)
def test_neighbouring_values_of_m_share_one_run_of_the_network(pair):
    with mock.patch.object(Network, "log_times", autospec=True, side_effect=Network.log_times) as log_times:
        orders = {tuple(pair.kernel.configs(pair.problem(m, 7040, 3968))) for m in range(2001, 2017)}
    assert len(orders) == log_times.call_count == 1


def test_a_short_fit_chooses_better_than_the_rough_time(stored):
    drawn, real = stored
    network = fitted(drawn[::2], epochs=30)
    uncorrected = replace(network, last=np.zeros_like(network.last))
    assert regrets(real, network).mean() - 1 < (regrets(real, uncorrected).mean() - 1) / 2


@pytest.mark.parametrize("pair", MAIN_PAIRS, ids=str)
@pytest.mark.parametrize("processors", [78, 114, 132])
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [
        (1, 1 << 20, 8192, 8192),
        (1, 16, 1 << 19, 16384),
        (1, 1, 64, 1 << 20),
        (1, 4096, 128, 1 << 18),
        (256, 8, 4096, 7168),
    ],
)
def test_past_the_fitted_sizes_the_choice_still_uses_the_whole_card(pair, processors, batch, m, n, k):
    problem = replace(pair.problem(m, n, k), batch=batch, target=Target("sm90", processors))
    rough, _ = workings(problem, pair.traits, pair.kernel.configs(problem))
    assert rough[0] < 1.35 * rough.min()
