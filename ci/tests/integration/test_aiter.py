"""The AITER front, against AITER's own vectors and against the reference on every target."""

from pathlib import Path

import numpy as np
import pytest
import torch

import narrowgemm as ng
from harness import MACHINES, on, random_operand
from narrowgemm._tensor.arrays import to_numpy
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.backend import journal
from narrowgemm.compat import aiter
from narrowgemm.testing import expect_gemm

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


def transposed(q):
    return q.scale.T.reshape(q.scale.shape)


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
    "gemm_a8w8_CK": ("int8_row", "int8_row", "int8", lambda a, w, b: (a.data, w.data, a.scale, w.scale, b)),
    "gemm_a8w8_blockscale_bpreshuffle": (
        "fp8_group128",
        "fp8_block128",
        "block",
        lambda a, w, b: (a.data, shuffled(w), transposed(a), w.scale),
    ),
    "gemm_a8w8_blockscale_preshuffle": (
        "fp8_group128",
        "fp8_block128",
        "block",
        lambda a, w, b: (a.data, shuffled(w).view(N // 16, 16 * K), transposed(a), w.scale),
    ),
    "gemm_afp4wfp4_preshuffle": (
        "mxfp4",
        "mxfp4",
        "a4w4",
        lambda a, w, b: (a.data, shuffled(w).view(N // 16, -1), scales(a).view(-1, K), scales(w).view(-1, K)),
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
SHUFFLED_SCALES = ["gemm_a4w4", "gemm_a8w4_preshuffle", "gemm_afp4wfp4_preshuffle"]
PRESHUFFLED = ["gemm_a4w4", *(front for front in FRONTS if "preshuffle" in front)]
OTHER_NAMES = ["gemm_a8w8_CK", "gemm_a8w8_blockscale_preshuffle", "gemm_afp4wfp4_preshuffle"]  # of the same problems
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


def stated_order(front):
    return {"scale_arch": "gfx950"} if front in SHUFFLED_SCALES else {}


@pytest.mark.parametrize("front", FRONTS)
def test_a_gemm_gives_the_peers_product(front):
    *_, arguments, expected = golden_case(front)
    assert (getattr(aiter, front)(*arguments, F32) - expected).abs().max() <= 1e-6 * expected.abs().max()
    assert front == "gemm_a8wfp4" or getattr(aiter, front)(*arguments).dtype == torch.bfloat16


@MACHINES
@pytest.mark.parametrize("front", [front for front in FRONTS if front not in OTHER_NAMES])
def test_a_gemm_runs_on_every_target(machine, front):
    a, w, bias, arguments, _ = golden_case(front, machine.device)
    with journal() as ran:
        y = getattr(aiter, front)(*arguments, F32, **stated_order(front))
    (choice,) = ran
    assert choice.problem.target.name == machine.target
    assert choice.kernel.backend != "reference"
    if machine.target == "gfx950" and front in SHUFFLED_SCALES:
        assert (choice.kernel.backend, choice.problem.w.layout) == ("flydsl", "aiter_gfx950")
    accumulator = choice.kernel.accumulator(choice.problem, choice.config)
    expect_gemm(a, w, accumulator=accumulator, out_dtype=F32, bias=bias).check(to_numpy(y))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("front", PRESHUFFLED)
def test_every_write_to_a_weight_is_seen(front, inference):
    """Torch counts none of these writes, so no cache could notice them."""
    with torch.inference_mode(inference):
        a, w, arguments = random_case(front)
        assert torch.equal(getattr(aiter, front)(*arguments), ng.gemm(a, w))
        data = random_operand(w.format, (N, K)).data
        w = ng.QTensor.from_parts(data, w.scale, w.format)
        arguments[1].data.copy_(shuffled(w).view_as(arguments[1]))
        assert torch.equal(getattr(aiter, front)(*arguments), ng.gemm(a, w))
        scale = arguments[3].data
        scale.add_(1) if scale.dtype == torch.uint8 else scale.mul_(2)
        doubled = ng.gemm(a, w) * (2 if scale.data_ptr() != w.scale.data_ptr() else 1)
        assert torch.equal(getattr(aiter, front)(*arguments), doubled)


@pytest.mark.parametrize(
    ("front", "backend"),
    [
        ("gemm_a4w4", "aot_eager"),
        ("gemm_afp4wfp4_preshuffle", "aot_eager"),
        ("gemm_a8w8_blockscale_bpreshuffle", "aot_eager"),
        ("gemm_a8w8_bpreshuffle", "inductor"),
    ],
)
def test_a_compiled_call_has_eagers_bits_and_sees_a_new_weight(front, backend):
    torch.compiler.reset()
    a, w, arguments = random_case(front)
    arguments = (arguments[0].view(a.data.dtype), *arguments[1:])
    compiled = torch.compile(getattr(aiter, front), backend=backend, fullgraph=True)
    assert torch.equal(compiled(*arguments), ng.gemm(a, w))
    w = ng.QTensor.from_parts(random_operand(w.format, (N, K)).data, w.scale, w.format)
    arguments[1].data.copy_(shuffled(w).view_as(arguments[1]))
    assert torch.equal(compiled(*arguments), ng.gemm(a, w))


def block_layer(x, w, w_scale):
    data, scale = aiter.per_group_quant_hip(x, quant_dtype=FP8, transpose_scale=True)
    return aiter.gemm_a8w8_blockscale_bpreshuffle(data, w, scale, w_scale)


def token_layer(x, w, w_scale):
    data, scale = torch.empty_like(x, dtype=FP8), x.new_empty(x.shape[0], 1)
    aiter.dynamic_per_token_scaled_quant(data, x, scale)
    return aiter.gemm_a8w8_bpreshuffle(data, w, scale, w_scale)


def plain_mxfp4_layer(x, w, w_scale):
    data, scale = aiter.dynamic_mxfp4_quant(x)
    return aiter.gemm_afp4wfp4(data, w, scale, w_scale)


def shuffled_mxfp4_layer(x, w, w_scale):
    data, scale = aiter.dynamic_mxfp4_quant(x, shuffle=True)
    return aiter.gemm_a4w4(data, w, scale, w_scale)


@pytest.mark.parametrize(
    ("layer", "front"),
    [
        (block_layer, "gemm_a8w8_blockscale_bpreshuffle"),
        (token_layer, "gemm_a8w8_bpreshuffle"),
        (plain_mxfp4_layer, "gemm_afp4wfp4"),
        (shuffled_mxfp4_layer, "gemm_a4w4"),
    ],
)
def test_a_whole_layer_is_right_eager_and_compiled_even_with_no_rows(layer, front):
    a, w, (_, data, _, scale, *_) = random_case(front)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for call, m in ((layer, 0), (layer, 1), (layer, 8), (compiled, 5), (compiled, 40)):
        x = torch.randn(m, K) * torch.rand(m, 1)
        assert torch.equal(call(x, data, scale), ng.gemm(ng.quantize(x, a.format), w))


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
    assert aiter.gemm_a8w8_per_token_scale(*arguments[:4], torch.float16, y) is y
    assert torch.equal(y, ng.gemm(a, w, out_dtype=torch.float16))
    y.zero_()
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


@pytest.mark.parametrize("front", SHUFFLED_SCALES)
def test_on_gfx1250_the_scales_order_must_be_stated(front):
    arguments = random_case(front)[2]
    torch.compiler.reset()
    for call in (getattr(aiter, front), torch.compile(getattr(aiter, front), backend="eager")):
        with ng.use("gfx1250", "reference"), pytest.raises(ValueError, match="pass scale_arch"):
            call(*arguments)
    with pytest.raises(ValueError, match="is in shuffle_scale's order, but"):
        getattr(aiter, front)(*arguments, scale_arch="gfx1250")


def test_the_triton_preshuffle_takes_plain_scales_below_32_rows_and_its_own_gfx1250_order():
    a, w, arguments = random_case("gemm_afp4wfp4_preshuffle", 31)
    assert torch.equal(aiter.gemm_afp4wfp4_preshuffle(a.data, arguments[1], a.scale, arguments[3]), ng.gemm(a, w))
    a, w, _ = random_case("gemm_afp4wfp4", 48)
    tiled_a, tiled_w = in_layout(a, "aiter_gfx1250_16x4_scales"), in_layout(w, "aiter_gfx1250_16x4")
    tiles = [q.scale.view(-1, K // 2) for q in (tiled_a, tiled_w)]
    y = aiter.gemm_afp4wfp4_preshuffle(a.data, tiled_w.data.view(N // 16, -1), *tiles, scale_arch="gfx1250")
    assert torch.equal(y, ng.gemm(a, w))


def test_transposed_scales_are_read_by_their_bytes_or_by_true_strides():
    x, w = torch.randn(5, K) * torch.arange(1, 6)[:, None], random_operand("fp8_block128", (N, K))
    expected = ng.gemm(ng.quantize(x, "fp8_group128"), w)
    data, scale = aiter.get_hip_quant(aiter.QuantType.per_1x128)(x, quant_dtype=aiter.dtypes.fp8, transpose_scale=True)
    plain = ng.quantize(x, "fp8_group128").scale
    assert scale.is_contiguous()
    assert torch.equal(scale, plain.T.reshape(5, 2))
    strided = scale.as_strided((5, 2), (1, 5))
    for given in (scale, strided):
        assert torch.equal(aiter.gemm_a8w8_blockscale_bpreshuffle(data, shuffled(w), given, w.scale), expected)
    assert torch.equal(aiter.gemm_a8w8_blockscale(data, w.data, strided, w.scale, backend="gluon"), expected)
    y = aiter.gemm_a8w8_blockscale_preshuffle(data, shuffled(w), plain, w.scale, None, None, None, False, False)
    assert torch.equal(y, expected)


@pytest.mark.parametrize(("group", "block"), [(32, (1, 32)), (32, (32, 32)), (32, (128, 128)), (128, (128, 128))])
def test_e8m0_blocks_are_told_by_their_shape(group, block):
    x, w = torch.randn(5, K), random_operand(ng.Format(element="e4m3fn", scale="e8m0", block=block), (N, K))
    expected = ng.gemm(ng.quantize(x, f"e4m3fn:e8m0:1x{group}", rounding="rceil"), w)
    options = {"quant_dtype": FP8, "group_size": group, "scale_type": E8M0}
    data, scale = aiter.per_group_quant_hip(x, **options)
    y = aiter.gemm_afp8wfp8(data, w.data, scale, w.scale, x_scale_group_size=group, w_scale_group_size=block)
    assert torch.equal(y, expected)
    with pytest.raises(ValueError, match="x_scale_group_size gives"):
        aiter.gemm_afp8wfp8(data, w.data, scale, w.scale, x_scale_group_size=160 - group)
    data, scale = aiter.per_group_quant_hip(x, transpose_scale=group == 128, **options)
    assert torch.equal(aiter.gemm_a8w8_blockscale_bpreshuffle(data, shuffled(w), scale, w.scale.view(E8M0)), expected)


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
    assert torch.equal(aiter.per_group_quant_hip(x, None, FP8, transpose_scale=True)[1], scale.T.reshape(scale.shape))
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
        tiled, written = quantizer(x, shuffle=True)[1], len(x) + -len(x) % 32
        assert tiled.shape == aiter.e8m0_shuffle(scale).shape
        assert same_bytes(tiled[:written], aiter.e8m0_shuffle(scale)[:written])
    assert aiter.dynamic_mxfp4_quant(x[:8])[1].stride() == (1, 8)


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_the_tensor_quantizers_fill_their_outputs(dtype):
    x, limit = torch.randn(2, 3, 64), 448 if dtype == FP8 else 127
    out, scale = torch.empty(6, 64, dtype=dtype), torch.empty(1)
    aiter.dynamic_per_tensor_quant(out, x, scale)
    assert scale == x.abs().max() / limit
    assert same_bytes(out, (x / scale).to(dtype).view(6, 64))
    assert same_bytes(aiter.get_hip_quant(aiter.QuantType(1))(x, quant_dtype=dtype)[0].view(6, 64), out)
    small = scale / 4
    aiter.static_per_tensor_quant(out, x, small)
    assert small == scale / 4
    assert same_bytes(out, (x / small).clamp(-limit - (dtype != FP8), limit).to(dtype).view(6, 64))
    assert same_bytes(aiter.per_tensor_quant_hip(x, small, dtype)[0].view(6, 64), out)


def test_the_mx_quantizer_takes_its_types_from_its_arguments():
    x = torch.randn(32, 256)
    data, scale = aiter.per_1x32_mx_quant_hip(x, quant_dtype=FP8)
    assert torch.equal(scale, x.view(32, 8, 32).abs().amax(-1) / 448)
    expected = ng.quantize(x, "mxfp8", rounding="rceil")
    data, scale = aiter.per_1x32_mx_quant_hip(x, quant_dtype=FP8, scale_type=E8M0, shuffle=True)
    assert (data.dtype, scale.dtype) == (FP8, E8M0)
    assert same_bytes(data, expected.data)
    assert same_bytes(scale[:32], scales(expected)[:32])
    expected = ng.quantize(x, "mxfp4", rounding="rceil", hadamard=32)
    for shuffle in (False, True):
        data, scale = aiter.per_1x32_f4_quant_hip(x, shuffle=shuffle, hadamard_rotate=True)
        assert same_bytes(data, expected.data)
        assert same_bytes(scale[:32], scales(expected)[:32] if shuffle else expected.scale)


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
        ("per_group_quant_hip", {"scale_type": torch.float16}),
        ("per_1x32_mx_quant_hip", {"scale_type": F32}),
        ("gemm_a8w8", {"backend": "ck"}),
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
    with pytest.raises(TypeError, match="two shuffles"):
        aiter.gemm_a8w8_bpreshuffle(*arguments)
    with pytest.raises(TypeError, match="fnuz"):
        aiter.gemm_a8w8(a.data.view(torch.float8_e4m3fnuz), *arguments[1:])
    a, w, arguments = random_case("gemm_a4w4")
    with pytest.raises(ValueError, match="A: scale has shape"):
        aiter.gemm_a4w4(a.data, shuffled(w), a.scale, scales(w))


@pytest.mark.parametrize(
    "held", [lambda t: t, lambda t: torch.nn.Parameter(t, requires_grad=False), lambda t: t.data.view(len(t), -1)]
)
def test_bytes_in_another_order_than_the_call_reads_are_refused(held):
    """At these sizes every order has the same shape."""
    x = torch.randn(256, 256)
    q, scale = aiter.pertoken_quant(x, quant_dtype=FP8)
    fp4, plain = aiter.per_1x32_f4_quant_hip(x)
    tiled_fp4, tiled = held(aiter.shuffle_weight(fp4)), held(aiter.per_1x32_f4_quant_hip(x, shuffle=True)[1])
    groups, by_row = aiter.per_group_quant_hip(x, quant_dtype=FP8)
    by_column, blocks = aiter.per_group_quant_hip(x, quant_dtype=FP8, transpose_scale=True)[1], torch.ones(2, 2)
    for name, call in (
        ("WQ", lambda: aiter.gemm_a8w8(q, held(aiter.shuffle_weight(q)), scale, scale)),
        ("XQ", lambda: aiter.gemm_a8w8(held(aiter.shuffle_weight(q)), q, scale, scale)),
        ("w", lambda: aiter.gemm_a8w8_per_token_scale(q, held(aiter.shuffle_weight(q)), scale, scale)),
        ("w", lambda: aiter.gemm_a8w8_bpreshuffle(q, held(aiter.shuffle_weight(q, (32, 16))), scale, scale)),
        ("w", lambda: aiter.gemm_afp4wfp4(fp4, tiled_fp4, plain, plain)),
        ("w_scales", lambda: aiter.gemm_afp4wfp4(fp4, fp4, plain, held(aiter.shuffle_scale(plain)))),
        ("x_scales", lambda: aiter.gemm_afp4wfp4(fp4, fp4, tiled, plain)),
        ("w", lambda: aiter.gemm_a8w8_bpreshuffle(q, held(aiter.pertoken_quant(x, quant_dtype=FP8)[0]), scale, scale)),
        ("B_scale", lambda: aiter.gemm_a4w4(fp4, tiled_fp4, tiled, held(aiter.per_1x32_f4_quant_hip(x)[1]))),
        ("A_scale", lambda: aiter.gemm_a4w4(fp4, tiled_fp4, held(plain), tiled)),
        ("B", lambda: aiter.gemm_a4w4(fp4, tiled_fp4, tiled, tiled, bpreshuffle=False)),
        ("x_scale", lambda: aiter.gemm_a8w8_blockscale(groups, q, held(by_column), blocks)),
        ("x_scale", lambda: aiter.gemm_a8w8_blockscale_bpreshuffle(groups, aiter.shuffle_weight(q), by_row, blocks)),
    ):
        with pytest.raises(ValueError, match=f"^{name} is .*, but this call reads one that is"):
            call()


def test_a_weight_may_be_shuffled_in_place():
    (x, x_scale), (w, scale) = (aiter.pertoken_quant(torch.randn(32, 64), quant_dtype=FP8) for _ in range(2))
    expected = aiter.gemm_a8w8(x, w, x_scale, scale)
    w.data.copy_(aiter.shuffle_weight(w))
    assert torch.equal(aiter.gemm_a8w8_bpreshuffle(x, w, x_scale, scale), expected)
