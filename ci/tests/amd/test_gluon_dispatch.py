"""Which calls reach the Gluon kernels for AMD, what becomes of the others, and the path to a real GPU."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton

import narrowgemm as ng
from counts.gluon_cases import CASES, Case, first_case, record
from harness import checked_gemm, guarded_operand, quantize_problem, random_operand
from narrowgemm._dispatch.select import choose, declined
from narrowgemm._dispatch.settings import Settings
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import Target, journal, kernels
from narrowgemm.backend.targets import device_target
from narrowgemm.testing import check_gemm
from narrowgemm_emulator import emulate
from narrowgemm_gluon.amd.tiles import Config
from narrowgemm_triton.toolchain import triton_rejects

TARGETS = ("gfx950", "gfx1250")
FP8 = {target: Case(target, "a8w8", "fp8_row", "fp8_row") for target in TARGETS}


def chosen(problem, **settings):
    return choose(problem, Settings(problem.target.name, **settings))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_tuned_kernel_serves_plain_and_prepared_weights(case):
    a, w = random_operand(case.a, (3, 2880)), random_operand(case.w, (48, 2880))
    with ng.use(target=case.target):
        for weight in (w, ng.prepare(w, activations=case.a)):
            assert record(ng.explain(a, weight).kernel).rank >= 100
    with ng.use(target=case.target, backend="gluon"):
        prepared = ng.prepare(w, activations=case.a)
        assert prepared.layout.startswith(("aiter", "gfx950"))
        assert not prepared.layout.endswith("_scales")
        assert ng.explain(a, prepared).kernel == case.name
    assert torch.equal(ng.dequantize(prepared), ng.dequantize(w))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_decode_fills_the_gpu_and_prefill_takes_a_largest_tile(case):
    narrow = case.problem(8, 256, 65536)
    decode = case.kernel.configs(narrow)[0]
    assert (decode.tile.decodes, decode.non_temporal) == (True, True)
    assert 1 < decode.splits <= narrow.target.compute_units // (256 // decode.tile.n)
    assert {config.splits for config in case.kernel.configs(replace(narrow, batch_invariant=True))} == {1}
    prefill = case.kernel.configs(case.problem(8192, 8192, 8192))[0]
    assert prefill == Config(prefill.tile)
    assert not prefill.tile.decodes
    assert prefill.tile == case.tiles()[-1]


def test_a_tile_fills_gfx950_without_a_split():
    case = FP8["gfx950"]
    config = case.kernel.configs(case.problem(1024, 6144, 4096))[0]
    assert (config.tile.m, config.tile.n, config.splits) == (128, 192, 1)
    assert case.kernel.configs(case.problem(8, 8192, 8192))[0].tile.k == 512


@pytest.mark.emulated
@pytest.mark.parametrize("mode", ["a8w8", "mxfp4"])
def test_the_first_stepping_of_gfx1250_gets_only_instructions_that_it_has(mode):
    case = first_case("gfx1250", mode)
    a, w = case.operands(5, 48, 1280)
    problem = case.problem(5, 48, 1280, out=torch.float32)
    problem = replace(problem, target=problem.target._replace(first_stepping=True))
    tile = next(tile for tile in case.kernel.tiles(problem) if not tile.decodes)
    tensors = {"a": a.data, "a_scale": a.scale, "w": w.data, "w_scale": w.scale, "out": torch.zeros(5, 48)}
    with emulate("gfx1250") as run:
        (launch,) = case.kernel.plan(problem, Config(tile)).launches
        launch(tensors)
    check_gemm(tensors["out"], a, w, accumulator="float32")
    assert {name for name in run.launches[0].counts.opcodes if "wmma" in name} == {"v_wmma_scale_f32_16x16x128_f8f6f4"}
    assert "gfx1250-strict" in case.kernel.declines(replace(problem, target=Target.named("gfx1250-strict")))


@pytest.mark.emulated
@pytest.mark.parametrize("target", TARGETS)
def test_a_layer_is_one_quantizer_and_one_gemm(target):
    w = random_operand("mxfp4", (48, 256))
    with emulate(target) as run, ng.use(backend="gluon"), journal() as ran:
        w = ng.prepare(w, activations="mxfp4")
        a = ng.quantize(torch.randn(5, 256).bfloat16(), "mxfp4", layout=f"aiter_{target}_scales")
        check_gemm(ng.gemm(a, w, out_dtype=torch.float32), a, w)
    assert [choice.kernel.name for choice in ran] == [f"gluon.{target}.quantize_mx", f"gluon.{target}.mxfp4"]
    assert [launch.name for launch in run.launches] == ["quantize_mx", "gemm"]


@pytest.mark.emulated
@pytest.mark.parametrize(
    "case", [Case("gfx950", "group", "fp8_group128", "fp8_block128", "gfx950_group_scales"), FP8["gfx1250"]], ids=str
)
def test_no_m_compiles_anew(case):
    w = random_operand(case.w, (48, 1024))
    activations = [in_layout(random_operand(case.a, (m, 1024)), case.a_layout) for m in (1, 2, 16, 17)]
    with emulate(case.target) as run:
        for a in activations:
            checked_gemm(case.name, a, w, config=Config(case.tiles()[0], 2), out_dtype=torch.float32)
            ng.quantize(torch.randn(a.shape).bfloat16(), "mxfp4")
    assert len({launch.assembly for launch in run.launches}) == 3


@pytest.mark.parametrize("target", TARGETS)
def test_what_cannot_be_loaded_in_16_bytes_goes_to_the_general_kernel(target):
    a, w = random_operand("int8_row", (3, 256)), random_operand("int8_row", (48, 256))
    ragged = random_operand("int8_row", (3, 250)), random_operand("int8_row", (48, 250))
    with ng.use(target=target):
        for pair in (ragged, (a, guarded_operand(w, "shifted")), (a, guarded_operand(w, "transposed"))):
            assert ng.explain(*pair).kernel == "triton.gemm"
    for problem in (quantize_problem(target, "mxfp4", 3, 48), quantize_problem(target, "mxfp4", 3, 64, static=True)):
        assert chosen(problem).kernel.backend == "triton"
    assert chosen(quantize_problem(target, "mxfp4", 1 << 22, 64)).kernel.backend == "triton"


@pytest.mark.parametrize("target", TARGETS)
def test_an_old_triton_leaves_the_work_to_the_next_kernel(target, monkeypatch, request):
    monkeypatch.setattr(triton, "__version__", "3.7.1")
    triton_rejects.cache_clear()
    request.addfinalizer(triton_rejects.cache_clear)
    problem = Case(target, "a8w8", "int8_row", "int8_row").problem(8, 64, 256)
    for choice in (chosen(problem), chosen(quantize_problem(target, "mxfp4", 3, 64))):
        assert choice.kernel.backend == "triton"
        assert any("needs Triton 3." in reason for reason in declined(choice.problem, Settings()).values())
    with pytest.raises(ValueError, match=r"needs Triton 3\.8\.0 or newer, and 3\.7\.1 is installed"):
        chosen(problem, backend="gluon")


@pytest.mark.parametrize("target", ["gfx942", "gfx1201", "gfx1251"])
def test_another_architecture_is_refused(target):
    with pytest.raises(ValueError, match=f"no kernels for this GPU, {target}"):
        chosen(replace(FP8["gfx950"].problem(8, 64, 256), target=Target(target)))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_fnuz_data_never_becomes_an_operand(dtype):
    with pytest.raises((TypeError, ValueError), match="fnuz"):
        ng.QTensor.from_parts(torch.zeros(4, 128).to(dtype), torch.ones(4), "fp8_row")


@pytest.mark.parametrize("target", TARGETS)
def test_a_rocm_device_names_its_own_target(target, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    properties = SimpleNamespace(gcnArchName=f"{target}:sramecc+:xnack-", multi_processor_count=256)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert device_target.__wrapped__(torch.device("cuda", 1)).name == target


@pytest.mark.emulated
@pytest.mark.parametrize("target", TARGETS)
def test_the_relaunch_that_a_gpu_takes_passes_the_same_arguments(target):
    """On a GPU, every call but the first gives raw addresses to the compiled handle."""
    case, config = FP8[target], Config(FP8[target].tiles()[0], 2)
    plan = case.kernel.plan(case.problem(5, 48, 1024, out=torch.float32), config)
    a, w = random_operand(case.a, (5, 1024)), random_operand(case.w, (48, 1024))
    tensors = {"a": a.data, "a_scale": a.scale, "w": w.data, "w_scale": w.scale, "out": torch.zeros(5, 48)}
    tensors |= {name: torch.empty(size, dtype=torch.uint8) for name, size in plan.scratch.items()}
    with emulate(target):
        for launch in plan.launches:
            launch.load(-1, tensors)
            launch.at(-1, 0, {name: tensor.data_ptr() for name, tensor in tensors.items()})()
        assert torch.equal(tensors["out"], checked_gemm(case.name, a, w, config=config, out_dtype=torch.float32))


@pytest.mark.parametrize(
    ("format", "per_word"), [("fp8_group128", 1), ("int4:float16:1x128", 2), ("int4:e5m2:1x128", 4)]
)
def test_group_scales_lie_where_their_layout_says(format, per_word):
    q = random_operand(format, (5, 7 * 128))
    stored, bits = in_layout(q, "gfx950_group_scales"), {1: torch.int32, 2: torch.int16, 4: torch.int8}[per_word]
    row, group = np.indices((5, 7))
    places = group // per_word * 5 * per_word + row * per_word + group % per_word
    assert torch.equal(stored.scale.view(bits).flatten()[places], q.scale.view(bits))
    assert torch.equal(stored.plain().scale.view(bits), q.scale.view(bits))
    with pytest.raises(ValueError, match="scale for every 128"):
        in_layout(random_operand("fp8_row", (5, 128)), "gfx950_group")


def test_the_records_import_no_compiler():
    assert {case.name for case in CASES} <= {kernel.name for kernel in kernels()}
    modules = "narrowgemm_gluon.amd.gfx950.records, narrowgemm_gluon.amd.gfx1250.records"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'triton' not in sys.modules"], check=True)
