"""The ops under opcheck, torch.compile, torch.export and CUDA graphs."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import narrowgemm as ng
from harness import cuda_target, on
from harness.models import check_on_cpu
from narrowgemm.backend import journal

CARD = [pytest.mark.gpu, pytest.mark.skipif(cuda_target() is None, reason="needs a GPU")]
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CARD)])
SCHEMES = {
    "fp8-mxfp4": ng.nn.Scheme("fp8_row", "mxfp4"),
    "static": ng.nn.Scheme("fp8_tensor", "fp8_tensor", input_scale=0.01),
    "mx": ng.nn.Scheme("mxfp4", "mxfp4"),
    "block": ng.nn.Scheme("fp8_group128", "fp8_block128"),
    "int8": ng.nn.Scheme("int8_row", "int8_row"),
    "weight-only": ng.nn.Scheme(None, "int4_group128"),
}
N, K = 192, 256


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def floats(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def layer_for(scheme, device):
    model = torch.nn.Sequential(torch.nn.Linear(K, N, device=device, dtype=torch.bfloat16))
    return ng.quantize_model(model, {"0": SCHEMES[scheme]})[0]


def check_one_graph(layer, backend, leading):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for m in (33, 2, 130):
        x = floats(*leading, m, K, device=layer.weight.device)
        before = x.clone()
        with journal() as eager_ran:
            expected = layer(x)
        with journal() as compiled_ran:
            actual = compiled(x)
        assert torch.equal(actual, expected)
        assert torch.equal(x, before)
        assert [choice.kernel for choice in compiled_ran] == [choice.kernel for choice in eager_ran]
    assert counter.frame_count == 1
    check_on_cpu(layer, x, actual)


@DEVICES
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_layer_traces_into_one_graph_with_eagers_bits(device, scheme):
    check_one_graph(layer_for(scheme, device), "aot_eager", (3,))


@DEVICES
@pytest.mark.parametrize("scheme", ["fp8-mxfp4", "static"])
def test_inductor_compiles_one_graph_with_eagers_bits(device, scheme):
    check_one_graph(layer_for(scheme, device), "inductor", ())


@pytest.mark.parametrize("target", ["sm90", "gfx950", "gfx1250"])
@pytest.mark.parametrize("scheme", ["fp8-mxfp4", "mx"])
def test_a_layer_prepared_for_a_gpu_traces_too(target, scheme):
    layer = layer_for(scheme, "cpu")
    with ng.use(target):
        layer.to("cpu")
    check_one_graph(layer, "aot_eager", (3,))


def test_a_layer_exports_with_a_dynamic_m():
    layer, x = layer_for("fp8-mxfp4", "cpu"), floats(9, K)
    program = torch.export.export(layer, (floats(5, K),), dynamic_shapes=({0: torch.export.Dim("m")},))
    assert torch.equal(program.module()(x), layer(x))


@on("sm90")
@pytest.mark.parametrize("m", [16, 333])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_cuda_graph_replays_on_new_inputs_and_new_weights(machine, scheme, m):
    layer, other, x = layer_for(scheme, "cuda"), layer_for(scheme, "cuda"), floats(m, K, device="cuda")
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with journal() as ran, torch.cuda.graph(graph):
        y = layer(x)
    assert ran[-1].kernel.backend in ("triton", "gluon")
    assert scheme != "fp8-mxfp4" or ran[-1].kernel.name == "gluon.sm90.fp8_mxfp4"
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(y, layer(x))
        check_on_cpu(layer, x, y)
        layer.load_state_dict(other.state_dict())
    assert torch.equal(y, other(x))


@on("sm90")
def test_compiles_own_cuda_graphs_give_eagers_bits(machine):
    layer = layer_for("fp8-mxfp4", "cuda")
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = floats(16, K, device="cuda")
        with journal() as ran, torch.no_grad():
            y = compiled(x)
        assert torch.equal(y, layer(x))
    assert not ran, "the last call should have been a replay"


@on("sm90")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_layer_moves_to_the_card_and_back(machine, scheme):
    layer, x = layer_for(scheme, "cpu"), floats(16, K, device="cuda")
    moved = copy.deepcopy(layer).cuda()
    a = x if moved.activations is None else ng.quantize(x, moved.activations)
    assert moved.weight.layout == ng.prepare(layer.weight.to("cuda"), activations=moved.activations or x.dtype).layout
    assert "w" not in ng.explain(a, moved.weight).converts
    check_on_cpu(moved, x, copy.deepcopy(moved)(x))
    assert moved.cpu().weight.layout == "plain"
    assert torch.equal(moved(x.cpu()), layer(x.cpu()))
