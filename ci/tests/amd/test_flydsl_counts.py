"""The FlyDSL kernels are lean, their table follows its model, and the command that times them works."""

import itertools
import shutil
from pathlib import Path

import pytest
import torch

import narrowgemm as ng
from benchmarks import gfx1250
from counts import count
from counts.flydsl_report import (
    AMD,
    KERNELS,
    PREFILL,
    REPORT,
    measure,
    model_errors,
    modelled_row,
    prefill_config,
    problem_for,
    report,
)
from harness import random_operand
from narrowgemm_emulator import emulate
from narrowgemm_flydsl.configs import shipped
from narrowgemm_flydsl.gfx1250 import table

LDS_BYTES = {"gfx950": 160 << 10, "gfx1250": 320 << 10}
LOADS = {"gfx950": ["buffer_load_dwordx4"], "gfx1250": ["tensor_load_to_lds"]}
WIDEST = {
    "flydsl.gfx1250.a8w8": "v_wmma_f32_16x16x128_fp8_fp8",
    "flydsl.gfx1250.a4w4": "v_wmma_scale_f32_32x16x128_f4",
    "gfx1250": "v_wmma_scale_f32_16x16x128_f8f6f4",
    "gfx950": "v_mfma_scale_f32_16x16x128_f8f6f4",
}


def every_config(default):
    cases = [
        pytest.param(
            kernel, config, id=f"{name}-{config}", marks=[pytest.mark.exhaustive] * (not default(kernel, config))
        )
        for name, kernel in KERNELS.items()
        for config in shipped(kernel.pair)
    ]
    return pytest.mark.parametrize(("kernel", "config"), cases)


@pytest.mark.emulated
@every_config(default=lambda kernel, config: config == prefill_config(kernel))
def test_the_main_loop_is_lean_and_never_stalls_on_its_loads(kernel, config):
    target, found = kernel.pair.target, measure(kernel, config)
    assert (found.counts.spills, found.counts.full_drains, found.loads) == (0, 0, LOADS[target])
    assert found.counts.matrix_opcodes == {WIDEST.get(kernel.name, WIDEST[target])}
    assert found.lds_bytes <= LDS_BYTES[target]
    assert found.bank_conflicts == (0 if target == "gfx950" else None)
    if config == prefill_config(kernel):
        assert found.counts.other_per_mflop <= AMD.get(kernel.name, AMD[f"flydsl.{target}.a8w4"])


@every_config(default=lambda kernel, config: False)
def test_no_ending_or_ragged_k_spills_or_swells_the_loop(kernel, config):
    def counted(k=PREFILL[2], **ending):
        [launch] = kernel.plan(problem_for(kernel, *PREFILL[:2], k, **ending), config).launches
        return count(launch.assembly())

    plain = counted().other_per_mflop
    endings = [(torch.float32, None, None), (torch.bfloat16, torch.bfloat16, None), (torch.half, torch.half, "relu")]
    endings += [(torch.bfloat16, torch.float32, "silu"), (torch.float32, torch.bfloat16, "gelu_tanh")]
    for (out, bias, activation), k in itertools.product(endings, {8192, 2880}):
        counts = counted(k, out=out, bias=bias, activation=activation)
        assert (counts.spills, counts.full_drains) == (0, 0)
        assert counts.other_per_mflop <= 1.15 * plain


@pytest.mark.exhaustive
@pytest.mark.emulated
def test_the_report_is_current():
    assert REPORT.read_text() == report()


def test_the_table_has_the_48_shapes_and_dispatch_follows_it():
    kernel = KERNELS[gfx1250.KERNEL]
    assert list(table.read()) == list(gfx1250.published())
    assert len(table.read()) == 48
    for shape, row in table.read().items():
        assert row.source == "timed" or row == modelled_row(shape)
        assert str(kernel.configs(problem_for(kernel, *shape))[0]) == row.config


def test_the_model_explains_aiters_published_times():
    assert all(0.75 < error < 1.42 for error in model_errors())


@pytest.fixture
def scratch_table(monkeypatch, tmp_path):
    monkeypatch.setattr(table, "PATH", Path(shutil.copy(table.PATH, tmp_path)))
    yield
    table.read.cache_clear()


@pytest.mark.emulated
def test_tuning_checks_each_config_and_its_winner_overrules_the_model(monkeypatch, scratch_table):
    kernel, shape = KERNELS[gfx1250.KERNEL], (3, 64, 512)
    candidates = shipped(kernel.pair)[:2]

    def slower_is_first(rivals):
        for calls in rivals.values():
            calls[-1]()
        return {config: 2.0 - candidates.index(config) for config in rivals}

    monkeypatch.setattr("narrowgemm_flydsl.configs.shipped", lambda pair: candidates)
    monkeypatch.setattr(gfx1250, "race", slower_is_first)
    with emulate("gfx1250") as run:
        printed = gfx1250.compare({shape: gfx1250.Published(4.0, candidates[0])}, "cpu", tune=True)
    assert sum("16x64x512" in launch.name for launch in run.launches) == 1 + 2 * len(candidates)
    assert [cell.strip() for cell in printed.splitlines()[-1].split("|")[4:8]] == ["1.00", "4.00", "", "4.00"]
    assert table.read()[shape] == (str(candidates[1]), "timed")
    assert len(table.read()) == 49
    assert kernel.configs(problem_for(kernel, *shape)) == candidates[::-1]


def test_the_benchmark_refuses_to_time_a_wrong_output():
    a, w = random_operand("fp8_row", (5, 512)), random_operand("fp8_row", (64, 512))
    y = ng.gemm(a, w)
    gfx1250.check(y, a, w)
    for wrong in (float("nan"), 1.02 * y.max()):
        with pytest.raises(AssertionError, match="1 outputs"):
            gfx1250.check(y.flatten().index_fill(0, y.argmax(), wrong).view_as(y), a, w)
