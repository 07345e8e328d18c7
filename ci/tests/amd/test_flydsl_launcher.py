"""Choosing, compiling and launching the FlyDSL kernels."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import narrowgemm as ng
from counts.flydsl_tiles import KERNELS, problem_for
from harness import gemm_problem, guarded, guarded_operand, random_operand
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import Target, journal
from narrowgemm.testing import check_gemm
from narrowgemm_emulator import Fault, emulate
from narrowgemm_flydsl import kernels, launcher
from narrowgemm_flydsl.configs import shipped
from narrowgemm_flydsl.device.work import Work
from narrowgemm_formats import LAYOUTS

each_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=list(KERNELS))


def python(program, **environment):
    command, environment = [sys.executable, "-c", program], os.environ | environment
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["flydsl.gfx950.a8w4", "flydsl.gfx1250.a8w8"])
@pytest.mark.parametrize("unsized", ["a", "out"])
def test_an_unsized_descriptor_passes_on_whole_tiles_and_faults_on_a_ragged_m(monkeypatch, name, unsized):
    class FaultyWork(Work):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            matrix = getattr(self, unsized)
            setattr(self, unsized, replace(matrix, rows=matrix.rows + (1 << 30)))

    kernel, n, k = KERNELS[name], 128, 512
    config, pair = shipped(kernel.pair)[0], kernel.pair

    def run(m):
        a, w = (
            guarded_operand(in_layout(random_operand(format, (rows, k)), layout))
            for format, layout, rows in ((pair.a, pair.a_layout, m), (pair.w, pair.w_layout, n))
        )
        out = guarded((m, n), torch.bfloat16, "cpu").tensor
        [launch] = kernel.plan(problem_for(kernel, m, n, k), config).launches
        with emulate(pair.target):
            launch({"a": a.data, "a_scale": a.scale, "w": w.data, "w_scale": w.scale, "out": out})
            check_gemm(out, a, w)

    run(config.m + 1)
    monkeypatch.setattr(kernels, "Work", FaultyWork)
    monkeypatch.setattr(launcher, "_handles", {})
    run(2 * config.m)
    with pytest.raises(Fault) as caught:
        run(config.m + 1)
    assert (caught.value.kind, caught.value.argument) == ("out-of-bounds", unsized)


@each_kernel
def test_default_dispatch_picks_it_for_a_prepared_weight_and_converts_nothing(kernel):
    pair = kernel.pair
    weight = random_operand(pair.w, (2112, 2880))
    with ng.use(target=pair.target):
        w = ng.prepare(weight, activations=pair.a)
        assert w.layout == pair.w_layout
        for m in (1, 300):
            explanation = ng.explain(random_operand(pair.a, (m, 2880)), w)
            assert (explanation.kernel, explanation.converts) == (kernel.name, {})


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["flydsl.gfx950.a8w4", "flydsl.gfx1250.a8w4", "flydsl.gfx1250.a8w8"])
def test_a_weight_in_any_other_layout_is_converted(name):
    pair = KERNELS[name].pair
    a, plain = random_operand(pair.a, (5, 512)), random_operand(pair.w, (64, 512))
    layouts = [layout.name for layout in LAYOUTS.values() if layout.rejects(pair.w, plain.shape) is None]
    assert len(layouts) > 2
    with emulate(pair.target), ng.use(backend="flydsl"), journal() as ran:
        results = [ng.gemm(a, in_layout(plain, layout)) for layout in layouts]
        check_gemm(results[0], a, plain)
    assert [choice.kernel.name for choice in ran] == [name] * len(layouts)
    assert all(torch.equal(y, results[0]) for y in results)


@each_kernel
def test_says_what_it_cannot_serve(kernel):
    good = problem_for(kernel, 3, 64, 512)

    def with_a(**fields):
        return replace(good, a=good.a._replace(data=good.a.data._replace(**fields)))

    assert kernel.rejects(good) is None
    assert kernel.rejects(replace(good, m=1 << 26, batch=1 << 17)) is None
    for reason, problem in (
        ("runs on", replace(good, target=Target("gfx942"))),
        ("multiplies", gemm_problem(good.target.name, "bf8_row", "mxfp4", 3, 64, 512)),
        ("K is 520", problem_for(kernel, 3, 64, 520)),
        ("rows of a", with_a(aligned=False)),
        ("rows of a", with_a(strides=(0, 520, 1))),
        ("rows of a", with_a(strides=(0, 0, 1))),
        ("4 MiB", with_a(strides=(0, 1 << 22, 1))),
        ("4 MiB", problem_for(kernel, 3, 1 << 20, 512)),
        ("preshuffled", replace(good, w=good.w._replace(data=good.w.data._replace(aligned=False)))),
    ):
        assert reason in kernel.declines(problem)


@each_kernel
def test_no_size_reaches_the_compiler(kernel):
    config = shipped(kernel.pair)[0]
    shapes = [(1, 64, 1024), (16, 128, 7168), (33, 2112, 7168), (75600, 13824, 5120)]
    launches = [kernel.plan(problem_for(kernel, *shape), config).launches[0] for shape in shapes]
    variants = [launch.variant for launch in launches]
    assert variants == [replace(variants[0], streams_weights=streams) for streams in (True, True, False, False)]
    assert launches[2].assembly() == launches[3].assembly()


def test_compiling_leaves_the_environment_as_it_was(monkeypatch):
    monkeypatch.setenv("ARCH", "x86_64")
    monkeypatch.delenv("FLYDSL_GPU_ARCH", raising=False)
    kernel = KERNELS["flydsl.gfx950.a8w4"]
    [launch] = kernel.plan(problem_for(kernel, 1, 64, 256), shipped(kernel.pair)[0]).launches
    assert 'gfx950"' in launch.assembly()
    assert (os.environ["ARCH"], os.environ.get("FLYDSL_GPU_ARCH")) == ("x86_64", None)


@pytest.mark.emulated
@pytest.mark.older_amd
def test_a_second_process_compiles_nothing(tmp_path):
    program = """if True:
        import torch, narrowgemm as ng, narrowgemm_emulator
        a, w = ng.quantize(torch.ones({m}, 256), "mxfp8"), ng.quantize(torch.ones(64, 256), "mxfp4")
        with narrowgemm_emulator.emulate("gfx950"), ng.use(backend="flydsl"):
            print(ng.gemm(a, w).unique().tolist())
    """
    cache = {"FLYDSL_RUNTIME_CACHE_DIR": str(tmp_path)}
    assert python(program.format(m=3), **cache).strip() == "[256.0]"
    assert python(program.format(m=20), **cache, FLYDSL_RUNTIME_RUN_ONLY="1").strip() == "[256.0]"


def test_without_flydsl_another_kernel_serves_and_explain_says_why():
    program = """if True:
        import sys
        sys.modules["flydsl"] = None
        import torch, narrowgemm as ng
        a, w = ng.quantize(torch.ones(3, 256), "mxfp8"), ng.quantize(torch.ones(64, 256), "mxfp4")
        with ng.use(target="gfx950"):
            explanation = ng.explain(a, ng.prepare(w, activations="mxfp8"))
        print(explanation.backend, explanation.declined["flydsl.gfx950.a8w4"])
    """
    backend, reason = python(program).split(maxsplit=1)
    assert backend in ("triton", "gluon")
    assert reason.startswith("it needs flydsl 0.4.1 or 0.5.0, which could not be imported")


@pytest.mark.emulated
def test_warming_up_leaves_nothing_to_compile(monkeypatch):
    with emulate("gfx950", workgroups=[]), ng.use(backend="flydsl"):
        w = ng.prepare(random_operand("mxfp4", (64, 256)), activations="mxfp8")
        ng.warm_up(ng.nn.Linear(w, activations="mxfp8"), max_tokens=40, progress=False)
        monkeypatch.setattr(launcher.Launch, "compile", None)
        layer = ng.nn.Linear(w, activations="mxfp8")
        with journal() as ran:
            for tokens in (1, 32, 33, 40):
                layer(torch.zeros(tokens, 256, dtype=torch.bfloat16))
    assert [choice.kernel.backend for choice in ran[1::2]] == ["flydsl"] * 4
