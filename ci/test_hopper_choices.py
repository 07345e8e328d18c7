"""The Hopper cost model's choices, against the times that every config took on an H100."""

import lzma
from pathlib import Path

import numpy as np
import pytest

from benchmarks.hopper_cases import MOST_REGRET
from benchmarks.hopper_fit import cases_by_family, regrets
from narrowgemm_gluon.sm90.cost import fitted_rates

pytestmark = pytest.mark.hopper

STORED_TIMES = Path(__file__).parents[1] / "reports" / "hopper_times.jsonl.xz"


def test_the_shipped_rates_choose_configs_near_the_fastest():
    families = cases_by_family(lzma.decompress(STORED_TIMES.read_bytes()).decode())
    assert sum(map(len, families.values())) > 4000
    for family, cases in families.items():
        ratios = np.array(regrets(cases, fitted_rates(family)))
        assert ratios.mean() < 1.03, family
        assert (ratios > MOST_REGRET).mean() < 0.02, family
