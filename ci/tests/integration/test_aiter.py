"""The AITER front, against AITER's own vectors and against the reference on every target."""

import gc
from pathlib import Path

import numpy as np
import pytest
import torch

import narrowgemm as ng
from harness import MACHINES, on, random_operand
from narrowgemm._ops import library as _ops
from narrowgemm._tensor.arrays import to_numpy
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import journal
from narrowgemm.compat import aiter
from narrowgemm.compat.aiter import _repacked
from narrowgemm.testing import expect_gemm
from narrowgemm_formats import Tiling

FP8, FP4, E8M0, F32 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.float32
M, N, K = 33, 144, 256


def golden(name):
    with np.load(Path(__file__).parents[2] / "golden" / f"{name}.npz") as arrays:
        return {key: torch.from_numpy(array) for key, array in arrays.items() if array.dtype.kind != "U"}


def same_bytes(actual, expected):
    return torch.equal(actual.contiguous().view(torch.uint8).cpu(), expected.contiguous().view(torch.uint8).cpu())


def shuffled(q):
    return aiter.shuffle_weight(q.data)


def scales(q):
    return aiter.shuffle_scale(q.scale)


# Each front's formats, the golden product that it should give, and its arguments before the output type.
FRONTS = {
    "gemm_a8w8": ("int8_row", "int8_row", "int8", lambda a, w, b: (a.data, w.data, a.scale, w.scale.T, b)),
    "gemm_a8w8_preshuffle": (
        "int8_row",
        "int8_row",
        "int8",
        lambda a, w, b: (a.data, shuffled(w).view(N // 16, 16 * K), a.scale[:, 0], w.scale[:, 0], b),
    ),
    "gemm_a8w8_bpreshuffle": ("fp8_row", "fp8_row", "fp8", lambda a, w, b: (a.data, shuffled(w), a.scale, w.scale, b)),
    "gemm_a8w8_blockscale": (
        "fp8_group128",
        "fp8_block128",
        "block",
        lambda a, w, b: (a.data, w.data, a.scale, w.scale),
    ),
    "gemm_a4w4": ("mxfp4", "mxfp4", "a4w4", lambda a, w, b: (a.data.view(FP4), shuffled(w), scales(a), scales(w), b)),
    "gemm_afp4wfp4": ("mxfp4", "mxfp4", "a4w4", lambda a, w, b: (a.data, w.data, a.scale, w.scale.T.contiguous().T)),
    "gemm_a8wfp4": (
        "fp8_row",
        "mxfp4",
        "a8w4_row",
        lambda a, w, b: (a.data, w.data, a.scale.new_empty(len(a.data), N), a.scale, w.scale),
    ),
    "gemm_a8w4_preshuffle": (
        "mxfp8",
        "mxfp4",
        "a8w4_mx",
        lambda a, w, b: (a.data, shuffled(w), scales(a), scales(w), b),
    ),
}
PRESHUFFLED = ["gemm_a8w8_preshuffle", "gemm_a8w8_bpreshuffle", "gemm_a4w4", "gemm_a8w4_preshuffle"]
GOLDEN_NAMES = {"int8_row": "int8", "fp8_row": "fp8", "fp8_group128": "block", "fp8_block128": "block"}


def golden_case(front, device="cpu"):
    vectors, (*formats, product, arguments) = golden("gemm"), FRONTS[front]
    operands = []
    for side, format in zip("aw", formats, strict=True):
        name = f"{GOLDEN_NAMES.get(format, format)}_{side}"
        data, scale = vectors["fp8_w" if name == "block_w" else name], vectors[f"{name}_scale"]
        operands.append(ng.QTensor.from_parts(data, scale.view(len(scale), -1), format).to(device))
    bias = vectors["bias"].flatten().to(device) if product in ("int8", "fp8") else None
    return *operands, bias, arguments(*operands, bias), vectors[f"{product}_out"]


def random_case(front, m=M, device="cpu"):
    a, w = random_operand(FRONTS[front][0], (m, K), device), random_operand(FRONTS[front][1], (N, K), device)
    return a, w, FRONTS[front][3](a, w, None)


@pytest.fixture
def repacks(monkeypatch):
    """Counts each time that something of a weight's size is unshuffled."""
    calls, unshuffle = [], Tiling.unshuffle

    def counted(self, array, shape):
        calls.extend([shape] * (shape[-2] == N))
        return unshuffle(self, array, shape)

    monkeypatch.setattr(Tiling, "unshuffle", counted)
    return calls


@pytest.mark.parametrize("front", FRONTS)
def test_a_gemm_gives_the_peers_product(front):
    *_, arguments, expected = golden_case(front)
    assert (getattr(aiter, front)(*arguments, F32) - expected).abs().max() <= 1e-6 * expected.abs().max()
    assert front == "gemm_a8wfp4" or getattr(aiter, front)(*arguments).dtype == torch.bfloat16


@MACHINES
@pytest.mark.filterwarnings("ignore:the scales are read")
@pytest.mark.parametrize("front", FRONTS)
def test_a_gemm_runs_on_every_target_and_repacks_at_most_once(machine, front, repacks):
    a, w, bias, arguments, _ = golden_case(front, machine.device)
    getattr(aiter, front)(*arguments, F32)
    repacks.clear()
    with journal() as ran:
        y = getattr(aiter, front)(*arguments, F32)
    assert not repacks
    (choice,) = ran
    assert choice.problem.target.name == machine.target
    assert choice.kernel.backend != "reference"
    if machine.target == "gfx950" and front in ("gemm_a4w4", "gemm_a8w4_preshuffle"):
        assert (choice.kernel.backend, choice.problem.w.layout) == ("flydsl", "aiter_gfx950")
    accumulator = choice.kernel.accumulator(choice.problem, choice.config)
    expect_gemm(a, w, accumulator=accumulator, out_dtype=F32, bias=bias).check(to_numpy(y))


@pytest.mark.parametrize("front", PRESHUFFLED)
def test_a_repacked_copy_follows_its_weight_and_dies_with_it(front, repacks):
    before, call = len(_repacked._copies), getattr(aiter, front)
    a, w, arguments = random_case(front)
    assert torch.equal(call(*arguments), ng.gemm(a, w))
    repacks.clear()
    call(arguments[0], arguments[1].view(N, -1), *arguments[2:])
    assert not repacks
    for through_data in (False, True):
        w = ng.QTensor.from_parts(random_operand(w.format, (N, K)).data, w.scale, w.format)
        (arguments[1].data if through_data else arguments[1]).copy_(shuffled(w).view_as(arguments[1]))
        if through_data:
            aiter.weights_changed()
        assert torch.equal(call(*arguments), ng.gemm(a, w))
    del arguments
    gc.collect()
    assert len(_repacked._copies) <= before


def test_another_weight_at_the_same_address_is_not_taken_for_the_first():
    a, w, arguments = random_case("gemm_a8w8_bpreshuffle")
    memory = arguments[1].view(torch.uint8).numpy()
    first = torch.from_numpy(memory).view(FP8)
    y = aiter.gemm_a8w8_bpreshuffle(a.data, first, a.scale, w.scale)
    memory ^= 0x80
    assert torch.equal(aiter.gemm_a8w8_bpreshuffle(a.data, torch.from_numpy(memory).view(FP8), a.scale, w.scale), -y)


def test_writes_to_scales_are_seen_even_in_inference_mode():
    with torch.inference_mode():
        a, w, arguments = random_case("gemm_a4w4")
        aiter.gemm_a4w4(*arguments)
        arguments[3].add_(1)
        assert torch.equal(aiter.gemm_a4w4(*arguments), 2 * ng.gemm(a, w))
        a, w, arguments = random_case("gemm_a8w8_bpreshuffle")
        aiter.gemm_a8w8_bpreshuffle(*arguments)
        w.scale.mul_(3)
        assert torch.equal(aiter.gemm_a8w8_bpreshuffle(*arguments), ng.gemm(a, w))


@pytest.mark.parametrize(("front", "backend"), [("gemm_a4w4", "aot_eager"), ("gemm_a8w8_bpreshuffle", "inductor")])
def test_a_compiled_call_has_eagers_bits_and_does_not_repack(front, backend, repacks):
    torch.compiler.reset()
    a, w, arguments = random_case(front)
    arguments = (arguments[0].view(a.data.dtype), *arguments[1:])
    compiled = torch.compile(getattr(aiter, front), backend=backend, fullgraph=True)
    compiled(*arguments)
    repacks.clear()
    assert torch.equal(compiled(*arguments), ng.gemm(a, w))
    assert not repacks


def test_the_op_passes_opcheck():
    a, w, _ = random_case("gemm_a4w4")
    flat = (*_ops.flattened(a), *_ops.flattened(in_layout(w, "aiter_gfx950")), None, None, None, False, False)
    torch.library.opcheck(_repacked.gemm_preshuffled, flat)


@on("sm90")
@pytest.mark.parametrize("front", ["gemm_a8w8_bpreshuffle", "gemm_a4w4"])
def test_a_preshuffled_call_replays_in_a_cuda_graph(machine, front):
    _, _, arguments = random_case(front, 16, "cuda")
    call, graph = getattr(aiter, front), torch.cuda.CUDAGraph()
    call(*arguments)
    with torch.cuda.graph(graph):
        y = call(*arguments)
    arguments[0].view(torch.uint8).copy_(random_case(front, 16, "cuda")[0].data.view(torch.uint8))
    graph.replay()
    assert torch.equal(y, call(*arguments))


def test_one_scale_or_an_expanded_one_serves_every_row():
    x, w = torch.ones(4, 128).to(FP8), torch.ones(16, 128).to(FP8)
    between_nans = torch.tensor([2, torch.nan, 3, torch.nan])
    for x_scale in (between_nans[:1], between_nans[0], between_nans[:1].expand(4, 1)):
        assert (aiter.gemm_a8w8(x, w, x_scale, between_nans[2:3]) == 768).all()
        assert (aiter.gemm_a8w8(x[:1], w, between_nans[0], between_nans[2:3]) == 768).all()


def test_the_triton_forms_fill_their_output():
    a, w, arguments = random_case("gemm_a8w8")
    y = torch.empty(M, N, dtype=torch.float16)
    assert aiter.gemm_a8w8(*arguments, torch.float16, y) is y
    assert torch.equal(y, ng.gemm(a, w, out_dtype=torch.float16))
    assert torch.equal(aiter.gemm_a8w8(*arguments, torch.int32), ng.gemm(a, w, out_dtype=F32).int())
    a, w, arguments = random_case("gemm_a8w8_blockscale")
    assert aiter.gemm_a8w8_blockscale(*arguments, torch.float16, y) is y
    assert torch.equal(y, ng.gemm(a, w, out_dtype=torch.float16))


def test_a_weight_may_be_padded_in_k():
    a, w = random_operand("fp8_row", (5, 80)), random_operand("fp8_row", (32, 80))
    padded = aiter.shuffle_weight(w.data, pad_k_to=128)
    assert padded.shape == (32, 128)
    assert torch.equal(aiter.gemm_a8w8_bpreshuffle(a.data, padded, a.scale, w.scale), ng.gemm(a, w))


@pytest.mark.parametrize("arch", ["gfx950", "gfx1250"])
def test_a4w4s_other_layouts(arch):
    a, w, bias = random_operand("mxfp4", (32, 352)), random_operand("mxfp4", (48, 352)), torch.randn(1, 48)
    tiled_a, tiled_w = in_layout(a, f"aiter_{arch}"), in_layout(w, f"aiter_{arch}")
    common, expected = (tiled_a.scale, tiled_w.scale, bias), ng.gemm(a, w, bias=bias[0])
    assert torch.equal(
        aiter.gemm_a4w4(tiled_a.data, tiled_w.data, *common, apreshuffle=True, scale_arch=arch), expected
    )
    y = aiter.gemm_a4w4(a.data.view(2, 16, -1), w.data, *common, bpreshuffle=False, scale_arch=arch)
    assert torch.equal(y, expected.view(2, 16, 48))


def test_on_gfx1250_the_scales_order_should_be_stated():
    with ng.use("gfx1250", "reference"), pytest.warns(UserWarning, match="scale_arch"):
        aiter.gemm_a4w4(*random_case("gemm_a4w4")[2])


def test_the_shuffles_give_aiters_bytes():
    vectors = golden("shuffle")
    assert torch.equal(aiter.shuffle_weight(vectors["w"]), vectors["w_16x16"])
    assert same_bytes(aiter.shuffle_weight(vectors["w"].view(FP4), (32, 16)), vectors["w_32x16"])
    for name in ("scale", "scale_ragged"):
        actual, expected = aiter.shuffle_scale(vectors[name].view(E8M0)), vectors[f"{name}_gfx950"]
        assert actual.dtype == E8M0
        assert torch.equal(actual.view(torch.uint8), torch.where(expected == 0, 127, expected))


def check_quantizers(device):
    vectors = golden("scaled8")
    x = vectors["x"].to(device)
    for name, dtype in (("int8", torch.int8), ("e4m3fn", FP8), ("e5m2", torch.float8_e5m2)):
        filled = torch.empty_like(x, dtype=dtype), x.new_empty(len(x))
        aiter.dynamic_per_token_quant_fp8_i8(filled[0], x, filled[1])
        for data, scale in (filled, aiter.per_token_quant_hip(x, quant_dtype=dtype)):
            assert data.dtype == dtype
            assert same_bytes(data, vectors[f"aiter_token_{name}_q"])
            assert torch.equal(scale.cpu().view(-1, 1), vectors[f"aiter_token_{name}_scale"])
    data, scale = aiter.per_group_quant_hip(x, quant_dtype=FP8)
    assert same_bytes(data, vectors["aiter_group128_e4m3fn_q"])
    assert torch.equal(scale.cpu(), vectors["aiter_group128_e4m3fn_scale"])
    vectors = golden("mxfp4_bf16")
    x = vectors["x"].to(device, torch.bfloat16)
    for name, quantizer in (
        ("aiter_triton", aiter.dynamic_mxfp4_quant),
        ("aiter_torch_rceil", aiter.per_1x32_f4_quant_hip),
    ):
        live = x.view(len(x), -1, 32).abs().amax(-1).cpu() > 0  # the peers differ on an all-zero block's scale
        data, scale = quantizer(x)
        assert same_bytes(data, vectors[f"{name}_q"])
        assert torch.equal(scale.view(torch.uint8).cpu()[live], vectors[f"{name}_scale"][live])
        assert same_bytes(quantizer(x, shuffle=True)[1], aiter.shuffle_scale(scale))
    assert aiter.dynamic_mxfp4_quant(x)[1].stride() == (1, len(x))


def test_the_quantizers_give_aiters_bytes():
    check_quantizers("cpu")


@MACHINES
def test_the_quantizers_give_aiters_bytes_on_every_target(machine):
    with journal() as ran:
        check_quantizers(machine.device)
    assert {choice.problem.target.name for choice in ran} == {machine.target}
    assert all(choice.kernel.backend != "reference" for choice in ran)


@pytest.mark.parametrize(
    ("front", "options"),
    [
        ("gemm_a8w8", {"splitK": 2}),
        ("gemm_a8w8", {"skip_reduce": True}),
        ("gemm_a8w8_preshuffle", {"config": {"BLOCK_SIZE_M": 64}}),
        ("gemm_a8w8_bpreshuffle", {"check": True}),
        ("gemm_a8w8_blockscale", {"isBpreshuffled": True}),
        ("gemm_a4w4", {"alpha": 2.0}),
        ("gemm_a4w4", {"beta": 1.0}),
        ("gemm_a4w4", {"global_A_scale": torch.ones(1)}),
        ("gemm_afp4wfp4", {"skip_reduce": True}),
        ("shuffle_weight", {"use_int4": True}),
        ("shuffle_weight", {"layout": (32, 32)}),
        ("shuffle_scale", {"is_guinterleave": True}),
        ("per_token_quant_hip", {"num_rows": torch.tensor([3])}),
        ("per_group_quant_hip", {"transpose_scale": True}),
        ("pertoken_quant", {"dtypeMax": 240}),
        ("dynamic_mxfp4_quant", {"scaling_mode": "floor"}),
    ],
)
def test_an_argument_that_cannot_be_honoured_raises(front, options):
    single = torch.ones(32, 128, dtype=torch.uint8 if "shuffle" in front else F32)
    arguments = random_case(front)[2] if front in FRONTS else (single,)
    with pytest.raises(ValueError, match=f"{next(iter(options))} is .* cannot honour"):
        getattr(aiter, front)(*arguments, **options)


def test_a_layout_or_type_that_would_be_misread_raises():
    a, w, arguments = random_case("gemm_a8w8")
    with pytest.raises(ValueError, match="from shuffle_weight"):
        aiter.gemm_a8w8(a.data, shuffled(w), a.scale, w.scale)
    with pytest.raises(TypeError, match="two shuffles"):
        aiter.gemm_a8w8_bpreshuffle(*arguments)
    with pytest.raises(TypeError, match="fnuz"):
        aiter.gemm_a8w8(a.data.view(torch.float8_e4m3fnuz), *arguments[1:])
    a, w, arguments = random_case("gemm_a4w4")
    with pytest.raises(ValueError, match="A: scale has shape"):
        aiter.gemm_a4w4(a.data, shuffled(w), a.scale, scales(w))
