"""Gates, grouped products, fused quantizers and experts through the public calls, against plain torch."""

import pytest
import torch
import torch.nn.functional as functional
from torch.utils import _pytree as pytree

import narrowgemm as ng
from narrowgemm.backend import journal
from narrowgemm.testing import check_gemm
from narrowgemm_reference import MismatchError

SILU = ng.Gate("silu")
CLAMPED = ng.Gate("silu", alpha=1.702, beta=1.0, limit=7.0, interleaved=True)
ASYMMETRIC = ng.Format(element="int4", scale="float32", block=(1, 32), zero_point=True)


def gated(y, gate):
    g, u = (y[..., 0::2], y[..., 1::2]) if gate.interleaved else y.chunk(2, -1)
    limit = gate.limit or torch.inf
    g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    return g * torch.sigmoid(gate.alpha * g) * (u + gate.beta)


def some_experts(weights="mxfp4", activations=torch.float32, gate=SILU, count=4, hidden=64, inner=96, **options):
    shapes = (count, 2 * inner, hidden), (count, hidden, inner)
    stacks = [ng.quantize(torch.randn(shape) / 8, weights) for shape in shapes]
    biases = {"gate_up_bias": torch.randn(shapes[0][:2]), "down_bias": torch.randn(shapes[1][:2])}
    return ng.prepare_experts(*stacks, activations=activations, gate=gate, **biases | options)


def routed(tokens=7, count=4, top_k=3, hidden=64):
    return torch.randn(tokens, hidden), torch.randint(-1, count + 1, (tokens, top_k)), torch.rand(tokens, top_k)


def by_loop(x, experts, ids, weights, weight_input=False):
    def rounded(values, index):
        if isinstance(experts.activations, torch.dtype):
            return values
        static = "global_scale" if experts.activations.global_scale else "scale"
        options = {static: experts.input_scales[index]} if experts.input_scales else {}
        return ng.dequantize(ng.quantize(values, experts.activations, **options))

    first, second, y = ng.dequantize(experts.gate_up), ng.dequantize(experts.down), torch.zeros_like(x)
    for token, slot in torch.cartesian_prod(*map(torch.arange, ids.shape)).tolist():
        if 0 <= (e := ids[token, slot]) < len(first):
            before, after = (weights[token, slot], 1) if weight_input else (1, weights[token, slot])
            h = gated(first[e] @ rounded(x[token] * before, 0) + experts.gate_up_bias[e], experts.gate)
            y[token] += after * (second[e] @ rounded(h, 1) + experts.down_bias[e])
    return y


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("gate", [SILU, CLAMPED])
def test_a_gate_follows_the_bias(gate):
    x, w, bias = 3 * torch.randn(2, 5, 64), ng.quantize(torch.randn(12, 64), "nvfp4"), torch.randn(12)
    close(ng.gemm(x, w, bias=bias, gate=gate), gated(x @ ng.dequantize(w).T + bias, gate))
    empty = ng.quantize(torch.randn(12, 0), "fp8_row")
    close(ng.gemm(x[..., :0], empty, bias=bias, gate=gate), gated(bias, gate).expand(2, 5, 6))
    with pytest.raises(ValueError, match="a gate has its own"):
        ng.gemm(x, w, gate=gate, activation="relu")


def test_grouped_and_masked_rows():
    x, w, bias = torch.randn(9, 64), ng.quantize(torch.randn(3, 8, 64), ASYMMETRIC), torch.randn(3, 8)
    whole = x @ ng.dequantize(w).mT + bias[:, None]
    y = ng.gemm(x, w, bias=bias, offsets=torch.tensor([2, 2, 7], dtype=torch.int32))
    close(y, torch.cat([whole[0, :2], whole[2, 2:7], torch.zeros(2, 8)]))
    y = ng.gemm(x.expand(3, 9, 64), w, bias=bias, counts=torch.tensor([9, 0, 4]))
    close(torch.cat([y[0], y[2, :4]]), torch.cat([whole[0], whole[2, :4]]))
    with pytest.raises(ValueError, match=r"offsets has shape \[2\]; use \[3\]"):
        ng.gemm(x, w, offsets=torch.tensor([2, 7]))
    with pytest.raises(TypeError, match=r"counts is torch\.float32"):
        ng.gemm(x[None], w, counts=torch.ones(3))


def test_the_raw_product_of_grouped_rows_is_checked_exactly():
    a, w = ng.quantize(torch.randn(9, 64), "int8_row"), ng.quantize(torch.randn(3, 8, 64), "int8_row")
    whole, offsets = a.data.int() @ w.data.int().mT, torch.tensor([2, 2, 7])
    y = ng.gemm(a, w, offsets=offsets, out_dtype=torch.int32)
    assert torch.equal(y, torch.cat([whole[0, :2], whole[2, 2:7], torch.zeros(2, 8, dtype=torch.int32)]))
    check_gemm(y, a, w, offsets=offsets)
    y[[6, 7], 0] += 1
    with pytest.raises(MismatchError, match="2 of 72"):
        check_gemm(y, a, w, offsets=offsets)


def test_the_raw_product_of_masked_rows_is_checked_up_to_each_count():
    a, w = ng.quantize(torch.randn(3, 9, 64), "int8_row"), ng.quantize(torch.randn(3, 8, 64), "int8_row")
    whole, counts = a.data.int() @ w.data.int().mT, torch.tensor([9, 0, 4])
    y, real = ng.gemm(a, w, counts=counts, out_dtype=torch.int32), torch.arange(9) < counts[:, None]
    assert torch.equal(y[real], whole[real])
    y[~real] = -1
    check_gemm(y, a, w, counts=counts)
    y[2, 3, 0] += 1
    with pytest.raises(MismatchError, match="1 of 216"):
        check_gemm(y, a, w, counts=counts)


@pytest.mark.parametrize("shape", [(64,), (2, 1, 64), (3, 1), (2, 3, 64), ()])
@pytest.mark.parametrize("arrange", [lambda t: t, lambda t: t.transpose(0, 1).contiguous().transpose(0, 1)])
def test_a_norms_factors_broadcast(shape, arrange):
    x, residual = arrange(torch.randn(2, 3, 64)), arrange(torch.randn(2, 3, 64))
    total, weight, bias = x + residual, torch.randn(shape, dtype=torch.float64), torch.randn(shape).bfloat16()
    q = ng.quantize(x, "int8_row", norm=ng.Norm(weight, kind="layer", bias=bias, eps=1e-3), residual=residual)
    expected = functional.layer_norm(total, (64,), eps=1e-3) * weight.float() + bias
    assert torch.equal(residual, total)
    assert ((ng.dequantize(q) - expected).abs() <= 0.501 * q.scale).all()


def test_transforms_cancel_and_are_never_left_out():
    x, weight, factors = torch.randn(5, 64), torch.randn(8, 64), torch.rand(64) + 0.5
    w = ng.quantize(weight, "int8_row", multiplier=1 / factors, hadamard=32)
    y = ng.gemm(ng.quantize(x, "int8_row", multiplier=factors, hadamard=32), w, out_dtype=torch.float32)
    assert (y - x @ weight.T).abs().max() < 0.4
    for a in (x, ng.quantize(x, "int8_row", hadamard=32), ng.quantize(x, "int8_row", multiplier=factors, hadamard=16)):
        with pytest.raises(ValueError, match="but the activations with"):
            ng.gemm(a, ng.shard(w, "N", 0, 2).to("cpu"))


def test_a_residual_may_not_overlap():
    x = torch.randn(4, 64)
    with pytest.raises(ValueError, match="residual overlaps x"):
        ng.quantize(x, "fp8_row", residual=x)
    with pytest.raises(ValueError, match="overlaps itself"):
        ng.quantize(x, "fp8_row", residual=torch.randn(64).expand(4, 64))


@pytest.mark.parametrize(
    ("weights", "activations", "options"),
    [
        ("mxfp4", torch.float32, {}),
        ("fp8_block128", "fp8_group128", {"gate": CLAMPED}),
        (ASYMMETRIC, "fp8_tensor", {"input_scales": (0.02, torch.tensor(0.05))}),
        ("nvfp4", "nvfp4", {"input_scales": torch.tensor([0.002, 0.005])}),
    ],
)
@pytest.mark.parametrize("weight_input", [False, True])
def test_the_layer_is_the_sum_over_its_slots(weights, activations, options, weight_input):
    experts, (x, ids, factors) = some_experts(weights, activations, **options), routed()
    factors[(ids < 0) | (ids > 3)] = torch.nan
    with journal() as ran:
        y = ng.moe(x, experts, ids, factors, weight_input=weight_input)
    close(y, by_loop(x, experts, ids, factors, weight_input))
    assert [choice.kernel.name for choice in ran] == [
        step.kernel for step in ng.explain(x, experts, ids, factors).steps
    ]


def test_quantized_tokens_and_a_given_output():
    experts, (x, ids, weights) = some_experts(activations="mxfp8"), routed()
    q, out = ng.quantize(x, "mxfp8", layout="aiter_gfx950_scales"), torch.empty(64, 7).T
    assert ng.moe(q, experts, ids, weights, out=out) is out
    assert torch.equal(out, ng.moe(x, experts, ids.int(), weights))
    assert ng.moe(q, experts, ids, weights).dtype == torch.bfloat16
    assert not ng.moe(x, experts, ids[:, :0], weights[:, :0]).any()
    assert ng.moe(x[:0], experts, ids[:0], weights[:0]).shape == (0, 64)


@pytest.mark.parametrize("gate", [SILU, CLAMPED])
@pytest.mark.parametrize(("weights", "inner"), [("mxfp4", 96), ("nvfp4", 96), ("fp8_block128", 320), (ASYMMETRIC, 128)])
def test_shards_add_up_to_the_layer(weights, inner, gate):
    experts, (x, ids, factors) = some_experts(weights, gate=gate, inner=inner), routed()
    whole = ng.moe(x, experts, ids, factors)
    close(sum(ng.moe(x, ng.shard(experts, "I", rank, 2), ids, factors) for rank in range(2)), whole)
    maps = torch.tensor([[0, 1, -1, -1], [-1, -1, 0, 1]])
    close(sum(ng.moe(x, ng.shard(experts, "E", r, 2), ids, factors, expert_map=maps[r]) for r in range(2)), whole)


@pytest.mark.parametrize("gate", [SILU, CLAMPED])
def test_a_shard_keeps_gate_and_up_rows_together(gate):
    x, w = torch.randn(3, 64), ng.quantize(torch.randn(24, 64), "mxfp4")
    parts = [ng.gemm(x, ng.shard(w, "N", rank, 3, gate), gate=gate) for rank in range(3)]
    close(torch.cat(parts, -1), ng.gemm(x, w, gate=gate))


def test_experts_are_a_pytree_and_keep_their_values_through_prepare():
    plain = some_experts(activations="fp8_tensor", input_scales=(0.1, 0.2), gate=CLAMPED, inner=128)
    with ng.use(target="sm90"):
        prepared = ng.prepare_experts(plain.gate_up, plain.down, activations="fp8_row", gate=CLAMPED)
    assert torch.equal(prepared.plain().gate_up.data, plain.gate_up.data)
    leaves, structure = pytree.tree_flatten(plain)
    assert len(leaves) == 8
    x, *routing = routed()
    assert torch.equal(ng.moe(x, pytree.tree_unflatten(leaves, structure), *routing), ng.moe(x, plain, *routing))
    assert plain.to("meta").input_scales[1].is_meta
    assert ng.moe(x.to("meta"), plain.to("meta"), *(tensor.to("meta") for tensor in routing)).shape == x.shape


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(7, 32)}, r"x has shape \[7, 32\]; use \[T, 64\]"),
        ({"x": ng.quantize(torch.ones(7, 64), "fp8_row")}, "x is fp8_row, but the experts take"),
        ({"ids": torch.zeros(6, 3, dtype=torch.int64)}, r"ids has shape \[6, 3\]"),
        ({"ids": torch.zeros(7, 3)}, r"ids is torch\.float32"),
        ({"weights": torch.ones(7, 2)}, r"weights has shape \[7, 2\]"),
        ({"weights": torch.ones(7, 3, device="meta")}, "weights is on meta"),
        ({"expert_map": torch.zeros(2, 2, dtype=torch.int32)}, "expert_map has shape"),
        ({"out": torch.ones(7, 64).half()}, "use the type of x"),
    ],
)
def test_bad_arguments_raise_before_any_launch(change, message):
    given = dict(zip(("x", "ids", "weights"), routed(), strict=True)) | {"experts": some_experts()}
    with journal() as ran, pytest.raises((TypeError, ValueError), match=message):
        ng.moe(**given | change)
    assert ran == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "fp8_tensor"}, "would mix tokens.*input_scales"),
        ({"activations": "fp8_block128"}, "would mix tokens"),
        ({"activations": "fp8_row", "input_scales": (1.0, 1.0)}, "input_scales was given"),
        ({"activations": "fp8_tensor", "input_scales": (1.0, 0.0)}, "positive"),
        ({"activations": ASYMMETRIC}, "zero points are for weights"),
        ({"down_bias": torch.ones(64)}, r"down_bias has shape \[64\]; use \[4, 64\]"),
    ],
)
def test_bad_experts_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        some_experts(**options)
