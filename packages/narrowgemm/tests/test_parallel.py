"""Shards of a QTensor, and parallel layers in two gloo processes on the loopback interface."""

import copy
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
from torch import distributed

import narrowgemm as ng
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.nn import ColumnParallelLinear, RowParallelLinear, Scheme
from narrowgemm.testing import expect_gemm
from narrowgemm_formats import FORMATS

SCHEMES = [
    Scheme("fp8_row", "mxfp4"),
    Scheme("fp8_tensor", "fp8_tensor"),
    Scheme("fp8_tensor", "fp8_row", input_scale=0.02),
    Scheme("int8_row", "int8_row"),
    Scheme("fp8_group128", "fp8_block128"),
    Scheme("mxfp4", "mxfp4", activation_rounding="floor"),
    Scheme(None, "int4_group128"),
    Scheme(None, "int4:float32:1x32:zero_point"),
    Scheme("nvfp4", "nvfp4", input_scale=0.004),
    Scheme("fp8_row", "mxfp4", smoothing=0.5, hadamard=32),
]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("along", "axis"), [("N", -2), ("K", -1)])
def test_shards_hold_exactly_the_same_values(format, along, axis):
    q = ng.quantize(torch.randn(2, 256, 512) * torch.rand(256, 1) * torch.rand(512), format)
    shards = [ng.shard(in_layout(q, "aiter_16x16"), along, rank, 2) for rank in range(2)]
    assert torch.equal(torch.cat([ng.dequantize(shard) for shard in shards], axis), ng.dequantize(q))
    first = ng.shard(q, along, 0, 2)
    assert first.data.untyped_storage().nbytes() == q.data.nbytes // 2
    assert ng.QTensor.from_parts(format=format, **first.parts).shape == first.shape


@pytest.mark.parametrize(
    ("format", "arguments", "cause"),
    [
        ("mxfp4", ("K", 0, 4), "4 parts of 90 would split a scale group"),
        ("fp8_block128", ("N", 0, 2), "split a scale group"),
        ("int4:float32:1xall", ("K", 0, 8), "split a byte"),
        ("fp8_row", ("N", 0, 5), "5 equal parts"),
        ("fp8_row", ("N", 2, 2), "rank is 2"),
        ("fp8_row", (0, 0, 2), "'N' or 'K'"),
    ],
)
def test_a_bad_split_is_refused(format, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        ng.shard(ng.quantize(torch.randn(192, 360), format), *arguments)


def whole_layer(scheme, k=256):
    calibrate = (lambda model: model(torch.randn(4, k))) if scheme.smoothing else None
    return ng.quantize_model(torch.nn.Sequential(torch.nn.Linear(k, 256)), {"0": scheme}, calibrate=calibrate)[0]


@torch.no_grad()
def check_against_the_whole(scheme, rank):
    layer, x = whole_layer(scheme), torch.randn(2, 5, 256) * torch.linspace(0.1, 3, 256)
    if scheme.activations != "fp8_tensor":
        x[0, 1, 200] = torch.nan
    for x in (x, x.bfloat16()):  # noqa: B020
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
        torch.testing.assert_close(ColumnParallelLinear(layer)(x), layer(x).chunk(2, -1)[rank], **exactly)
        torch.testing.assert_close(ColumnParallelLinear(layer, gather_output=True)(x), layer(x), **exactly)
        y = copy.deepcopy(RowParallelLinear(layer, distributed.group.WORLD))(x.chunk(2, -1)[rank])
        static = {"global_scale" if scheme.activations == "nvfp4" else "scale": layer.input_scale}
        options = {"rounding": scheme.activation_rounding, "multiplier": layer.input_multiplier, **static}
        a = ng.quantize(x, scheme.activations, hadamard=layer.hadamard, **options) if scheme.activations else x
        expected = expect_gemm(a, layer.weight, accumulator="float32", out_dtype=x.dtype, bias=layer.bias)
        assert y.dtype == x.dtype
        expected.check(y.float().numpy())


def check_gradients():
    first, second = whole_layer(SCHEMES[0]), whole_layer(SCHEMES[-1])
    x, grad = torch.randn(5, 256, requires_grad=True), torch.randn(5, 256)
    (expected,) = torch.autograd.grad(second(first(x)), x, grad)
    row, gathering = RowParallelLinear(second), ColumnParallelLinear(second, gather_output=True)
    for y in (row(ColumnParallelLinear(first)(x)), gathering(first(x))):
        torch.testing.assert_close(torch.autograd.grad(y, x, grad)[0], expected)


def check_experts(rank):
    """The ranks' results add up to the whole layer's. Groups of 32 are the same groups in a shard."""
    gate_up, down = (ng.quantize(torch.randn(4, n, k) / 8, "mxfp4") for n, k in ((256, 64), (64, 128)))
    biases = {"gate_up_bias": torch.randn(4, 256), "down_bias": torch.randn(4, 64)}
    x, ids, weights = torch.randn(9, 64), torch.randint(4, (9, 2)), torch.rand(9, 2)
    expert_map = torch.tensor([[0, 1, -1, -1], [-1, -1, 0, 1]])[rank]
    for gate in (ng.Gate("silu"), ng.Gate("silu", alpha=1.702, beta=1, limit=7, interleaved=True)):
        layer = ng.nn.Experts(gate_up, down, gate=gate, activations="mxfp8", **biases)
        for along, options in (("I", {}), ("E", {"expert_map": expert_map})):
            y = ng.moe(x, ng.shard(layer.prepared, along, rank, 2), ids, weights, **options)
            distributed.all_reduce(y)
            torch.testing.assert_close(y, layer(x, ids, weights))


def worker(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=60), 2, rank)
    torch.manual_seed(0)
    for scheme in SCHEMES:
        check_against_the_whole(scheme, rank)
    check_gradients()
    check_experts(rank)
    with pytest.raises(ValueError, match="split a scale group of the activations"):
        RowParallelLinear(whole_layer(Scheme("fp8_group128", "fp8_row"), k=128))
    distributed.destroy_process_group()


def test_two_processes_give_the_unsharded_result(tmp_path):
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "rendezvous"]) for rank in range(2)]
    assert [process.wait() for process in ranks] == [0, 0]


if __name__ == "__main__":
    worker(int(sys.argv[1]), sys.argv[2])
