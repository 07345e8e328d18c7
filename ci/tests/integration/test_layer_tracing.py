"""A layer's weight, transforms and gradients under torch.compile and torch.export, and its moves to a GPU."""

import copy
import io

import accelerate
import pytest
import torch
from torch import nn

import narrowgemm as ng
from harness import on

SCHEME = ng.nn.Scheme("fp8_tensor", "mxfp4", input_scale="calibrated", smoothing=0.5, hadamard=32)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def model_of(scheme=SCHEME, dtype=torch.float32):
    model, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)).to(dtype), torch.randn(5, 256, dtype=dtype)
    calibrate = (lambda model: model(x)) if scheme is SCHEME else None
    return ng.quantize_model(model, {"*": scheme}, calibrate=calibrate, progress=False), x


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def test_layers_share_one_graph_with_eagers_bits_and_gradients():
    (model, x), call = model_of(), compiled(lambda layer, x: layer(x))
    for layer, stance in zip(model, ("default", "fail_on_recompile"), strict=True):
        with torch.compiler.set_stance(stance):
            results = call(layer, x.requires_grad_()), layer(x)
        assert torch.equal(*results)
        gradients = [torch.autograd.grad(y.square().sum(), (x, layer.bias)) for y in results]
        torch.testing.assert_close(*gradients)


@torch.no_grad()
def test_compiled_code_reads_the_weight_and_passes_quantized_inputs():
    (layer, _), x = model_of()
    twin = copy.deepcopy(layer)

    def uses(x):
        a = ng.quantize(x, "fp8_tensor", scale=twin.input_scale, multiplier=twin.input_multiplier, hadamard=32)
        return layer(a), ng.gemm(a, layer.weight), x.to(layer.weight.dtype) @ layer.weight.T[:, :9]

    uses_compiled = compiled(uses)
    torch.testing.assert_close(uses_compiled(x), uses(x), rtol=0, atol=0)
    twin.input_multiplier.mul_(2)
    with pytest.raises(RuntimeError, match="lacks its input_multiplier"):
        uses_compiled(x)
    with pytest.raises(RuntimeError, match="cannot be written"):
        compiled(lambda: layer.weight[0].mul_(2))()


@torch.no_grad()
def test_an_exported_model_is_saved_and_loaded():
    (model, x), file = model_of(), io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)).run_decompositions(), file)
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), model(x))


def offload_groups(model, **options):
    from diffusers.hooks import apply_group_offloading  # only a GPU's tests pay for these imports

    import narrowgemm.integrations.diffusers  # noqa: F401

    apply_group_offloading(model, "cuda", offload_type="leaf_level", **options)


OFFLOADS = {
    "cpu": lambda model, _: accelerate.cpu_offload(model, torch.device("cuda")),
    "prepared": lambda model, _: accelerate.cpu_offload(model.cuda(), torch.device("cuda")),
    "disk": lambda model, folder: accelerate.disk_offload(model.cuda(), folder, torch.device("cuda")),
    "device map": lambda model, _: accelerate.dispatch_model(model, {"0": 0, "1": "cpu"}),
    "groups": lambda model, _: offload_groups(model),
    "groups on disk": lambda model, folder: offload_groups(model, offload_to_disk_path=str(folder)),
    "streams": lambda model, _: offload_groups(model, use_stream=True, record_stream=True),
}


@on("sm90")
@pytest.mark.parametrize("offload", OFFLOADS)
@torch.no_grad()
def test_an_offloaded_model_runs_the_same_kernels_and_leaves_the_gpu_free(machine, offload, tmp_path):
    model, x = model_of(("fp8_row", "mxfp4"), torch.bfloat16)
    resident, x = copy.deepcopy(model).cuda(), x.cuda()
    with ng.backend.journal() as expected_ran:
        expected = resident(x)
    OFFLOADS[offload](model, tmp_path)
    for _ in range(2):
        with ng.backend.journal() as ran:
            assert torch.equal(model(x), expected)
        assert [choice.kernel for choice in ran] == [choice.kernel for choice in expected_ran]
    assert not model[1].weight.is_cuda
    assert not model[1].weight.qtensor.data.is_cuda


@on("sm90")
def test_a_prepared_weight_is_read_written_and_differentiated_on_the_gpu(machine):
    (layer, _), x = model_of(dtype=torch.bfloat16)
    moved, x = copy.deepcopy(layer).cuda(), x.cuda().requires_grad_()
    torch.testing.assert_close(moved.weight.cpu().dequantize(), layer.weight.dequantize())
    (gradient,) = torch.autograd.grad(moved(x).sum(), x)
    torch.testing.assert_close(gradient, torch.ones_like(x) @ moved.weight)
    address, expected = moved.weight.qtensor.data.data_ptr(), 2 * moved.bias - moved(x)
    moved.weight.data *= -1
    assert moved.weight.qtensor.data.data_ptr() == address
    torch.testing.assert_close(moved(x), expected, rtol=0.02, atol=0.02)
