"""Smoothing, the Hadamard rotation, nvfp4 and zero points in a layer, and inputs that are already quantized."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import narrowgemm as ng
from narrowgemm.nn import Scheme
from narrowgemm.testing import check_gemm

BOTH = {"smoothing": 0.5, "hadamard": 32}
SCHEMES = {
    "both": Scheme("mxfp4", "mxfp4", **BOTH),
    "rotated": Scheme("fp8_row", "mxfp4", hadamard=64),
    "static": Scheme("fp8_tensor", "fp8_row", input_scale="calibrated", **BOTH),
    "nvfp4": Scheme("nvfp4", "nvfp4", input_scale="calibrated"),
    "zero points": Scheme("fp8_row", "int4:float32:1x32:zero_point", smoothing=0.5),
}
EACH = pytest.mark.parametrize("scheme", SCHEMES)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.out = nn.Linear(128, 128), nn.Linear(128, 128), nn.Linear(128, 32)

    def forward(self, x):
        return self.out(self.q(x) + self.k(x))


def with_outliers(rows):
    x = torch.randn(rows, 128)
    x[:, ::37] *= 40
    return x


def quantized(scheme, model=None):
    calibrate = (lambda model: model(with_outliers(64))) if scheme.needs_calibration else None
    return ng.quantize_model(model or Block(), {"*": scheme}, calibrate=calibrate, progress=False)


def input_for(layer, x, **changes):
    static = {"global_scale" if layer.activations == "nvfp4" else "scale": layer.input_scale}
    options = {"multiplier": layer.input_multiplier, "hadamard": layer.hadamard, **static} | changes
    return ng.quantize(x, layer.activations, **options)


def error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


def test_the_transforms_tame_outliers_and_are_undone_on_the_weight():
    model, x = Block(), with_outliers(64)
    plain, both = (quantized(Scheme("int8_row", "int8_row", **options), copy.deepcopy(model)) for options in ({}, BOTH))
    assert error(both.q(x), model.q(x)) < 0.5 * error(plain.q(x), model.q(x))
    assert error(both.q.weight, model.q.weight) < 0.03
    assert torch.equal(ng.dequantize(both.q.weight), both.q.weight)
    both.q.weight.data += model.k.weight.detach()
    assert error(both.q(x), model.q(x) + x @ model.k.weight.T) < 0.02
    with pytest.raises(ValueError, match="hadamard=32"):
        ng.gemm(ng.quantize(x, "int8_row"), both.q.weight)


@EACH
@torch.no_grad()
def test_one_quantizer_feeds_the_layers_that_share_an_input(scheme):
    model, x = quantized(SCHEMES[scheme]), with_outliers(5)
    a = input_for(model.q, x)
    for layer in (model.q, model.k, model.k):
        assert torch.equal(layer(a), layer(x))
        check_gemm(layer(a), a, layer.weight, bias=layer.bias)


@pytest.mark.parametrize(
    ("scheme", "changes", "cause"),
    [
        ("both", {"hadamard": None}, "layer 'q' has hadamard=32"),
        ("both", {"multiplier": None}, "layer 'q' lacks its input_multiplier"),
        ("both", {"multiplier": torch.ones(128)}, "layer 'q' lacks its input_multiplier"),
        ("rotated", {"multiplier": torch.full((128,), 2.0)}, "input_multiplier"),
        ("nvfp4", {"hadamard": 16}, "has hadamard=None"),
        ("static", {"scale": None}, "lacks its input_scale"),
        ("static", {"scale": 0.5}, "lacks its input_scale"),
        ("nvfp4", {"global_scale": 0.5}, "lacks its input_scale"),
    ],
)
def test_an_input_that_was_quantized_otherwise_is_refused(scheme, changes, cause):
    layer, x = quantized(SCHEMES[scheme]).q, with_outliers(5)
    layer(input_for(layer, x))
    with pytest.raises(ValueError, match=cause):
        layer(input_for(layer, x, **changes))
    with pytest.raises(ValueError, match="but its input is int8_row"):
        layer(ng.quantize(x, "int8_row"))


def test_a_quantized_input_gives_the_bias_a_gradient_and_its_source_an_error():
    layer, x = quantized(Scheme("fp8_row", "fp8_row")).q, torch.randn(5, 128)
    layer(ng.quantize(x, "fp8_row")).sum().backward()
    assert torch.equal(layer.bias.grad, torch.full((128,), 5.0))
    with pytest.raises(RuntimeError, match="no gradient"):
        layer(ng.quantize(x.requires_grad_(), "fp8_row")).sum().backward()


@EACH
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_brings_every_part_and_transform(scheme, assign):
    model, x = quantized(SCHEMES[scheme]), with_outliers(5)
    wanted = SCHEMES[scheme]
    other = quantized(Scheme(wanted.activations, wanted.weights, input_scale=wanted.input_scale and 1.0))
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())), assign=assign)
    assert torch.equal(other(x), model(x))
    assert torch.equal(copy.deepcopy(model).double().float()(x), model(x))


@pytest.mark.parametrize(("scheme", "lost"), [("rotated", "q.weight_hadamard"), ("zero points", "q.weight_multiplier")])
def test_a_state_dict_that_has_lost_a_transform_is_refused(scheme, lost):
    model = quantized(SCHEMES[scheme])
    with pytest.raises(RuntimeError, match="loaded together"):
        model.load_state_dict({name: value for name, value in model.state_dict().items() if name != lost})


def test_a_checkpoint_may_bring_transforms_for_float_activations():
    w, multiplier, x = torch.randn(16, 128), torch.rand(128) + 0.5, torch.randn(5, 128)
    layer = ng.nn.Linear(ng.quantize(w, "int8_row", multiplier=multiplier, hadamard=32), dtype=torch.float32)
    assert error(layer.weight, w) < 0.02
    torch.testing.assert_close(layer(x), x @ layer.weight.T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("hadamard", "order"), [(None, torch.inf), (32, 2)])
def test_factors_follow_each_columns_size_over_every_call_and_every_layer_that_shares_the_input(hadamard, order):
    model = nn.ModuleDict({"q": nn.Linear(64, 16), "k": nn.Linear(64, 8)})
    batches = [torch.randn(rows, 64) * torch.rand(64).add(0.1) for rows in (5, 9)]
    x, w = (torch.cat(rows).detach().norm(order, 0) for rows in (batches, [model.q.weight, model.k.weight]))
    factors = x**0.75 / w**0.25

    def calibrate(model):
        for batch in batches:
            model.q(batch), model.k(batch)

    ng.quantize_model(model, {"*": Scheme("fp8_row", "mxfp4", smoothing=0.75, hadamard=hadamard)}, calibrate=calibrate)
    for layer in model.values():
        torch.testing.assert_close(layer.input_multiplier, factors.median() / factors)


def test_columns_that_calibration_never_saw_stay_finite():
    model, x = Block(), torch.randn(8, 128)
    model.q.weight.data[:, 1] = 0
    expected = model.q(x)
    ng.quantize_model(model, {"q": Scheme("fp8_row", "fp8_row", smoothing=0.5)}, calibrate=lambda m: m(x * (x[0] > 0)))
    assert error(model.q(x), expected) < 0.06


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"smoothing": 0.5}, "need each other"),
        ({"smoothing": 2}, "from 0 to 1"),
        ({"hadamard": 24}, "power of two"),
        ({"hadamard": 256}, "'q': its K is 128"),
        ({"hadamard": 32, "activations": None}, "activations is None"),
        ({"activations": "nvfp4"}, "static global scale"),
        ({"activations": "int8:float32:1xall:zero_point"}, "weights only"),
    ],
)
def test_a_bad_scheme_is_refused(entry, cause):
    with pytest.raises(ValueError, match=cause):
        ng.quantize_model(Block(), {"*": {"activations": "fp8_row", "weights": "mxfp4"} | entry})
