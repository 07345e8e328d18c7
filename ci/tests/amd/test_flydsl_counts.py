"""The FlyDSL kernels are lean, their tiles match AITER's in the model, and the command that times them works."""

import itertools

import pytest
import torch

from benchmarks import gfx1250
from counts import count
from counts.flydsl_report import AMD, DECODE, PREFILL, REPORT, decode, measure, prefill_config, report
from counts.flydsl_tiles import KERNELS, gfx1250_fp8, problem_for
from narrowgemm.backend.amd_time import Tiling
from narrowgemm_emulator import emulate
from narrowgemm_flydsl.configs import shipped
from narrowgemm_flydsl.variants import LDS_BYTES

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
@pytest.mark.older_amd
@every_config(default=lambda kernel, config: kernel.name in AMD and config == prefill_config(kernel))
def test_the_main_loop_is_lean_and_never_stalls_on_its_loads(kernel, config):
    target, found = kernel.pair.target, measure(kernel, config)
    assert (found.counts.spills, found.counts.full_drains, found.loads) == (0, 0, LOADS[target])
    assert found.counts.scalar_spills == 0
    assert found.counts.matrix_opcodes == {WIDEST.get(kernel.name, WIDEST[target])}
    assert found.lds_bytes <= LDS_BYTES[target]
    assert found.bank_conflicts == (0 if target == "gfx950" else None)
    if config == prefill_config(kernel):
        assert found.counts.other_per_mflop <= AMD.get(kernel.name, AMD[f"flydsl.{target}.a8w4"])


@every_config(default=lambda kernel, config: False)
def test_no_epilogue_or_ragged_k_spills_or_swells_the_loop(kernel, config):
    def counted(k=PREFILL[2], **epilogue):
        [launch] = kernel.plan(problem_for(kernel, *PREFILL[:2], k, **epilogue), config).launches
        return count(launch.assembly())

    plain = counted().other_per_mflop
    epilogues = [(torch.float32, None, None), (torch.bfloat16, torch.bfloat16, None), (torch.half, torch.half, "relu")]
    epilogues += [(torch.bfloat16, torch.float32, "silu"), (torch.float32, torch.bfloat16, "gelu_tanh")]
    for (out, bias, activation), k in itertools.product(epilogues, {8192, 2880}):
        counts = counted(k, out=out, bias=bias, activation=activation)
        assert (counts.spills, counts.scalar_spills, counts.full_drains) == (0, 0, 0)
        assert counts.other_per_mflop <= 1.15 * plain


@pytest.mark.older_amd
@pytest.mark.parametrize("kernel", KERNELS.values(), ids=list(KERNELS))
def test_decode_is_one_launch_that_streams_its_weights_and_rarely_meets_a_barrier(kernel):
    found = decode(kernel)
    assert (found.launches, found.scalar_spills) == (1, 0)
    assert found.non_temporal_loads > 0
    assert found.k_between_barriers is None or found.k_between_barriers >= 512


@every_config(default=lambda kernel, config: False)
def test_few_rows_and_plain_scales_spill_nothing(kernel, config):
    problem = problem_for(kernel, *DECODE, a_layout="plain", bias=torch.bfloat16)
    counts = count(kernel.plan(problem, config).launches[-1].assembly())
    assert (counts.spills, counts.scalar_spills, counts.full_drains) == (0, 0, 0)


@pytest.mark.parametrize("name", [name for name in KERNELS if "gfx1250" in name])
def test_the_first_stepping_gets_only_the_matrix_instruction_that_it_has(name):
    kernel = KERNELS[name]
    [launch] = kernel.plan(problem_for(kernel, *PREFILL, "gfx1250-strict"), prefill_config(kernel)).launches
    assembly = launch.assembly()
    assert 'gfx1250-strict"' in assembly
    assert {word for word in assembly.split() if word.startswith("v_wmma")} == {WIDEST["gfx1250"]}
    assert (count(assembly).spills, count(assembly).scalar_spills) == (0, 0)


@pytest.mark.exhaustive
@pytest.mark.emulated
def test_the_report_is_current():
    assert REPORT.read_text() == report()


def test_in_the_model_our_tiles_are_as_good_as_aiters():
    found = gfx1250_fp8()
    assert found.shapes == 48
    assert found.mean <= 1
    assert found.within_a_tenth >= 0.9


@pytest.mark.emulated
def test_the_benchmark_checks_an_output_before_it_times_it(monkeypatch):
    def two_microseconds(contenders):
        for calls in contenders.values():
            calls[-1]()
        return dict.fromkeys(contenders, 2.0)

    monkeypatch.setattr(gfx1250, "race", two_microseconds)
    shapes = {(3, 64, 512): gfx1250.Published(4.0, Tiling(16, 64, 512))}
    with emulate("gfx1250"):
        printed = gfx1250.compare(shapes, "cpu")
    assert [cell.strip() for cell in printed.splitlines()[-1].split("|")[4:8]] == ["2.00", "4.00", "", "2.00"]
    no_gemm = emulate("gfx1250", workgroups=lambda name, grid: [] if name.startswith("narrowgemm") else None)
    with no_gemm, pytest.raises(AssertionError, match="192"):
        gfx1250.compare(shapes, "cpu")
