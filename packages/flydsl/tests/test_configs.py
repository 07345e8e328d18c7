"""Choosing a config needs no compiler."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from narrowgemm.backend import GemmProblem, Target, View, dense_operand
from narrowgemm_flydsl.configs import shipped
from narrowgemm_flydsl.geometry import output_tiles, split_of
from narrowgemm_flydsl.records import BACKEND
from narrowgemm_flydsl.variants import Config

each_kernel = pytest.mark.parametrize("kernel", BACKEND.kernels, ids=lambda kernel: kernel.name)


def dense_problem(pair, m, n, k):
    a, w = dense_operand(pair.a, (1, m, k), pair.a_layout), dense_operand(pair.w, (1, n, k), pair.w_layout)
    return GemmProblem(Target.named(pair.target), 1, m, n, k, a, w, View.dense(torch.bfloat16, (1, m, n)))


@given(k=st.integers(1, 1 << 20), splits=st.integers(1, 64))
def test_splits_cover_k_and_none_is_empty(k, splits):
    count, tiles = split_of(k, Config(32, 64, 256, 1, 2, 4, splits))
    assert count <= splits
    assert (count - 1) * tiles * 256 < k <= count * tiles * 256


@each_kernel
def test_every_shape_gets_shipped_configs_and_batch_invariance_never_splits(kernel):
    for k in range(32, 1100, 32):
        problem = dense_problem(kernel.pair, 7, 2112, k)
        assert {replace(config, splits=1) for config in kernel.configs(problem)} == set(shipped(kernel.pair))
        assert {config.splits for config in kernel.configs(replace(problem, batch_invariant=True))} == {1}


@each_kernel
def test_only_a_weight_too_narrow_to_fill_the_gpu_is_split_along_k(kernel):
    for m, n, k in ((1, 4096, 4096), (16, 28672, 4096), (256, 8192, 8192), (1024, 6144, 4096)):
        assert kernel.configs(dense_problem(kernel.pair, m, n, k))[0].splits == 1
    narrow = dense_problem(kernel.pair, 3, 512, 65536)
    config = kernel.configs(narrow)[0]
    assert config.m <= 64
    assert output_tiles(narrow, config) * split_of(narrow.k, config)[0] >= narrow.target.compute_units // 2


@each_kernel
def test_prefill_takes_large_tiles_that_fill_the_gpu(kernel):
    config = kernel.configs(dense_problem(kernel.pair, 32760, 5120, 5120))[0]
    assert config.splits == 1
    assert config.m * config.n >= 128 * 256
    problem = dense_problem(kernel.pair, 1024, 6144, 4096)
    assert output_tiles(problem, kernel.configs(problem)[0]) == problem.target.compute_units
