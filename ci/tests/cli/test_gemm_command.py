"""`narrowgemm gemm` and `narrowgemm info`."""

import re

import pytest
import torch

from harness import cuda_target, on
from narrowgemm._cli import gemm as command
from narrowgemm._cli import info, main
from narrowgemm._cli.gemm_operands import PRECISIONS
from narrowgemm.backend import Remediable, journal
from narrowgemm_triton.gemm import record as gemm_record
from narrowgemm_triton.quantize import records as quantize_records

SMALL = "-m=33 -n=48 -k=256 -warmup=0 -repeat=1"


@pytest.fixture
def gemm(capsys):
    def run(flags):
        with journal() as ran:
            try:
                status = main(["gemm", *flags.split()])
            except SystemExit as stop:
                status = stop.code
        printed = capsys.readouterr()
        return status, printed.out + printed.err, [choice for choice in ran if hasattr(choice.problem, "w")]

    return run


def test_the_defaults_are_those_of_the_readme(gemm, monkeypatch):
    seen = []
    monkeypatch.setattr(command, "_seconds", lambda _, flags: (seen.append((flags.warmup, flags.repeat)) or 1e-3, ""))
    status, text, (choice,) = gemm("")
    problem = choice.problem
    assert (status, seen) == (0, [(10, 100)])
    assert (problem.batch, problem.m, problem.n, problem.k, problem.a.element) == (1, 1024, 2048, 64, "e4m3fn")
    assert f"kernel:  {choice.kernel.name}" in text
    assert "1 ms, 0.2684 TFLOPS, 4.395 GB/s" in text
    assert "verdict: correct (by numpy" in text


@pytest.mark.parametrize(
    ("flags", "a", "w"),
    [
        ("-prec=fp8 -quant_mode=aquant", "fp8_group128", "fp8_tensor"),
        ("-prec bf8 -quant_mode bquant", "bf8_tensor", "bf8_group128"),
        ("-quant_mode=rowcol", "fp8_row", "fp8_row"),
        ("-prec=BF8 -quant_mode=rowcolquant", "bf8_row", "bf8_row"),
        ("-quant_mode=tensor", "fp8_tensor", "fp8_tensor"),
        ("-quant_mode=abquant -group_size=1x128x128", "fp8_group128", "fp8_block128"),
        ("-prec=i4fp8", "int4:e4m3fn:1x128", "fp8_tensor"),
        ("-prec=i4bf8", "int4:e5m2:1x128", "bf8_tensor"),
        ("-prec=i4f32fp8", "int4_group128", "fp8_tensor"),
        ("-prec=i4f32bf8 -init=1", "int4_group128", "bf8_tensor"),
        ("-prec=fp8i4 -init=2", "fp8_tensor", "int4:e4m3fn:1x128"),
        ("-prec=bf8i4 -split_k=1 -flush_cache=false -rotating_count=3", "bf8_tensor", "int4:e5m2:1x128"),
    ],
)
def test_each_precision_and_mode(gemm, flags, a, w):
    status, text, (choice, _) = gemm(f"{SMALL} -timer=cpu {flags}")
    assert (status, choice.problem.a.format, choice.problem.w.format) == (0, a, w)
    assert re.search(r"ms, .* TFLOPS, .* GB/s \(CPU timer\)\nverdict: correct", text)


def test_layouts_strides_and_batch_reach_the_kernel(gemm):
    flags = "-b 2 -a_layout=C -b_layout=R -c_layout=C -stride_a=40 -stride_b 50 -stride_c=35 -stride_q=7"
    status, _, (choice, *_) = gemm(f"{SMALL} {flags}")
    views = (choice.problem.a.data, choice.problem.w.data, choice.problem.out, choice.problem.a.scale)
    assert (status, choice.problem.batch) == (0, 2)
    assert [view.strides[1:] for view in views] == [(1, 40), (1, 50), (1, 35), (7, 1)]
    assert gemm(f"{SMALL} -prec=i4fp8 -stride_a=320")[2][0].problem.a.data.strides[1] == 160


def test_warm_ups_and_repeats_are_run(gemm):
    assert len(gemm(f"{SMALL} -timer=cpu -warmup=3 -repeat=5")[2]) == 1 + 3 + 5


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("fault", [0.05, torch.nan])
def test_one_wrong_element_fails(gemm, monkeypatch, level, fault):
    call = command._call

    def wrong(operands):
        call(operands)
        operands.out[0, -1, -1] += fault * (1 if cuda_target() is None else 100)

    monkeypatch.setattr(command, "_call", wrong)
    status, text, _ = gemm(f"{SMALL} -v={level}")
    assert (status, "verdict: fail" in text, "not checked" in text) == ((1, True, False) if level else (0, False, True))


@pytest.mark.parametrize("level", [1, 2])
def test_a_tolerance_replaces_the_bound(gemm, level):
    assert [gemm(f"{SMALL} -v={level} -e={tolerance}")[0] for tolerance in (0.1, 1e-9, 0)] == [0, 1, 1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-m=0", "-m"),
        ("-k=1e3", "whole number"),
        ("-prec=fp16", "invalid choice"),
        ("-prec=i4fp8 -quant_mode=tensor", "goes with -quant_mode=aquant"),
        ("-prec=i4fp8 -k=255", "even K"),
        ("-stride_a=255", "at least 256"),
        ("-stride_q=1", "-stride_q is 1"),
        ("-e=nan", "-e is nan"),
        ("-split_k=2", "-split_k"),
        ("-preshuffleb=1 -b_layout=R", "-preshuffleb"),
        ("-m=2000000000 -n=2000000000", "these sizes need"),
        ("-m=1000000 -stride_a=2000000000", "these sizes need"),
        ("-repeat=1000000000", "to 100000"),
    ],
)
def test_bad_flags_name_their_cause(gemm, flags, cause):
    status, text, ran = gemm(f"{SMALL} {flags}")
    assert (status, ran) == (2, [])
    assert cause in text


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("target", "flags", "backend", "layouts"),
    [
        ("gfx950", "-prec=i4fp8 -preshufflequant=1", "gluon", ("gfx950_group_scales", "plain")),
        ("gfx950", "-prec=fp8i4 -preshuffleb -preshufflequant", "gluon", ("plain", "gfx950_group")),
        ("gfx950", "-quant_mode=bquant -preshuffleb=1", "gluon", ("plain", "aiter_16x16")),
        ("gfx1250", "-quant_mode=rowcolquant -preshuffleb=1 -v=2", "flydsl", ("plain", "aiter_16x16")),
    ],
)
def test_an_absent_amd_gpu_is_emulated_and_not_timed(gemm, target, flags, backend, layouts):
    if cuda_target() == target:
        pytest.skip("the GPU is here")
    status, text, (choice,) = gemm(f"{SMALL} -target={target} {flags}")
    assert (status, choice.problem.target.name, choice.kernel.backend) == (0, target, backend)
    assert (choice.problem.a.layout, choice.problem.w.layout) == layouts
    assert f"emulated {target}" in text
    assert "verdict: correct" in text
    assert not re.search("TFLOPS|GB/s| ms", text)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
@pytest.mark.parametrize(("prec", "mode"), [(prec, mode) for prec, (*_, modes) in PRECISIONS.items() for mode in modes])
def test_every_precision_and_mode_runs_on_each_amd_target(gemm, target, prec, mode):
    status, text, ran = gemm(f"{SMALL} -target={target} -prec={prec} -quant_mode={mode} -preshuffleb -preshufflequant")
    assert (status, {choice.problem.target.name for choice in ran}) == (0, {target}), text


@on("sm90")
@pytest.mark.parametrize("flags", ["", "-quant_mode=rowcol -v=2", "-prec=fp8i4 -preshuffleb=1", "-prec=i4bf8 -b=2"])
def test_the_gpu_is_timed_by_its_own_clock(machine, gemm, flags):
    status, text, ran = gemm(flags and f"-m=130 -n=256 -k=512 {flags}")
    assert status == 0, text
    assert {choice.problem.target.name for choice in ran} == {"sm90"}
    assert re.search(r"TFLOPS, .* GB/s \(GPU timer.*\nverdict: correct", text)


def test_info_lists_kernels_for_each_target(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert re.search(
        r"sm90 .*\n  triton: .*triton.gemm.*\n  gluon: .*fp8_mxfp4.*\n  flydsl: unavailable: it has no", text
    )
    assert re.search(r"gfx950 .*\n.*\n.*\n  flydsl: .*flydsl.gfx950.a8w4", text)
    assert ("No GPU" in text) == (cuda_target() is None)


def test_info_says_why_a_back_end_is_unavailable(capsys, monkeypatch):
    reason = Remediable("it needs Triton 3.6.0 or newer, and 2.0 is installed")
    for module in (gemm_record, quantize_records):
        monkeypatch.setattr(module, "portable_rejects", lambda target: reason)
    monkeypatch.setattr(info, "_versions", lambda: {"narrowgemm-all": "1", "narrowgemm": "1"})
    main(["info"])
    text = capsys.readouterr().out
    assert f"triton: unavailable: {reason}" in text
    assert "Both narrowgemm-all and the separate packages" in text
