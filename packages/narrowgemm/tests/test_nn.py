"""`nn.Linear` and `quantize_model`."""

import copy
import io
import weakref
from collections import OrderedDict

import pytest
import safetensors.torch
import torch
from torch import nn

import narrowgemm as ng
from narrowgemm.nn import Scheme
from narrowgemm.testing import check_gemm

PAIR = ("fp8_row", "mxfp4")
PLAN = {"up": Scheme("fp8_tensor", "fp8_row", input_scale=0.0123), "head": (None, "int4_group128"), "*": PAIR}


def network(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = {"up": nn.Linear(64, 160), "act": nn.GELU(), "down": nn.Linear(160, 96), "head": nn.Linear(96, 10, False)}
    return nn.Sequential(OrderedDict(layers)).to(dtype)


def prepared(model, target):
    with ng.use(target):
        return model.to("cpu")


def through_torch_save(value, weights_only):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=weights_only)


def same_state(model, other):
    pairs = zip(model.state_dict().items(), other.state_dict().items(), strict=True)
    return all(
        m == n and x.dtype == y.dtype and torch.equal(x.view(torch.uint8), y.view(torch.uint8))
        for (m, x), (n, y) in pairs
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("pair", [PAIR, ("int8_row", "int8_row"), ("mxfp8", "mxfp4"), (None, "int4_group128")])
@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (0,)])
def test_a_layer_is_the_gemm_of_its_formats_in_the_dtype_given(pair, dtype, leading):
    model, x = network(), torch.randn(*leading, 64).to(dtype)
    w, bias = ng.quantize(model.up.weight, pair[1]), model.up.bias
    y = ng.quantize_model(model, {"up": pair}).up(x)
    assert (y.dtype, y.shape) == (dtype, (*leading, 160))
    rows = x.view(-1, 64)
    check_gemm(y.view(-1, 160), ng.quantize(rows, pair[0]) if pair[0] else rows, w, bias=bias)


def test_the_first_match_wins_and_unmatched_layers_stay():
    model = network()
    assert ng.quantize_model(model, {"up": None, "*[pn]": {"activations": None, "weights": "int8_row"}}) is model
    assert [type(layer) for layer in model] == [nn.Linear, nn.GELU, ng.nn.Linear, nn.Linear]
    assert "activations=None, weights=int8_row" in repr(model)
    with pytest.warns(UserWarning, match="'head' has no effect"):
        assert isinstance(ng.quantize_model(network(), {"*": PAIR, "head": None}).head, ng.nn.Linear)


def test_a_schemes_options_reach_the_calls():
    model, x = network(), torch.randn(5, 64)
    w, bias = ng.quantize(model.up.weight, "mxfp4", rounding="floor"), model.up.bias
    scheme = Scheme("mxfp4", "mxfp4", activation_rounding="ceil", weight_rounding="floor", batch_invariant=True)
    with ng.backend.journal() as ran:
        y = ng.quantize_model(model, {"up": scheme}).up(x)
    assert ran[-1].problem.batch_invariant
    check_gemm(y, ng.quantize(x, "mxfp4", rounding="ceil"), w, bias=bias)


def test_calibration_keeps_the_largest_input():
    model, batches = network(), [torch.randn(4, 64), 3 * torch.randn(4, 64), torch.randn(4, 64)]
    hidden = torch.cat([model[:2](batch) for batch in batches])
    plan = {"*": Scheme("fp8_tensor", "fp8_row", input_scale="calibrated")}
    with pytest.raises(ValueError, match="'head': calibrate never called it"):
        ng.quantize_model(model, plan, calibrate=lambda model: model[:3](batches[0]))
    with pytest.raises(ValueError, match="need each other"):
        ng.quantize_model(model, plan)
    ng.quantize_model(model, plan, calibrate=lambda model: [model(batch) for batch in batches])
    assert torch.equal(model.down.input_scale, ng.quantize(hidden, "fp8_tensor").scale)
    x = 10 * batches[0]
    check_gemm(
        model.up(x), ng.quantize(x, "fp8_tensor", scale=model.up.input_scale), model.up.weight, bias=model.up.bias
    )


def test_progress_is_shown(capsys):
    ng.quantize_model(network(), PLAN, progress=True)
    assert "3/3" in capsys.readouterr().err


def test_float_weights_are_freed_and_a_shared_layer_stays_shared():
    layer = nn.Linear(32, 32)
    model, weight = nn.Sequential(layer, layer), weakref.ref(layer.weight)
    del layer
    with pytest.raises(ValueError, match="same module as '0'"):
        ng.quantize_model(model, {"0": PAIR})
    ng.quantize_model(model, {"*": PAIR})
    assert model[0] is model[1]
    assert weight() is None


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def with_nan():
    layer = nn.Linear(8, 8)
    layer.weight.data[3, 3] = torch.nan
    return layer


def hooked():
    layer = nn.Linear(8, 8)
    layer.register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.Linear(33, 8), "K is 33"),
        (lambda: nn.Linear(8, 8, dtype=torch.float64), "float64"),
        (lambda: nn.Linear(8, 8, device="meta"), "meta device"),
        (lambda: Scaled(8, 8), "forward of its own"),
        (lambda: nn.MultiheadAttention(8, 2), "reads its weight"),
        (lambda: nn.LazyLinear(8), "Uninitialized"),
        (lambda: ng.nn.Linear(ng.quantize(torch.ones(8, 8), "mxfp4")), "already quantized"),
        (with_nan, "NaN"),
        (hooked, "hooks"),
    ],
)
def test_a_layer_that_cannot_be_converted_is_reported_before_any_change(make, cause):
    model = network().append(make())
    before = list(model.modules())
    with pytest.raises(ValueError, match=f"layer '4.*{cause}"):
        ng.quantize_model(model, {"*": PAIR})
    assert list(model.modules()) == before


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ({"up": PAIR, "donw": PAIR}, "'donw' matches no linear layer; the nearest name is 'down'"),
        ({"up": PAIR, "ead": None}, r"as '\*ead' does"),
        ({"up": PAIR, "act": PAIR}, "GELU"),
        ({"up": PAIR, "down": ("fp8_row", "fp4")}, "'down': weights: format is 'fp4'"),
        ({"up": "mxfp4"}, "pair"),
        ({"up": {"weights": "mxfp4"}}, "both activations and weights"),
        ({"up": {"activations": None, "weight": "mxfp4"}}, "'weight' is not a field"),
        ({"up": {"activations": "fp8_row", "weights": "mxfp4", "input_scale": 1}}, "use fp8_tensor"),
        ({"up": {"activations": "fp8_tensor", "weights": "mxfp4", "input_scale": 0}}, "positive"),
        ({"up": {"activations": "fp8_tensor", "weights": "mxfp4", "batch_invariant": True}}, "other rows"),
        ({"up": {"activations": "fp8_row", "weights": "mxfp4", "fast_accum": "false"}}, "True or False"),
        ({}, "empty"),
        (PAIR, "use a mapping"),
    ],
)
def test_a_bad_plan_is_reported_before_any_change(plan, cause):
    model = network()
    with pytest.raises((TypeError, ValueError), match=cause):
        ng.quantize_model(model, plan)
    assert same_state(model, network())


def test_static_scales_do_not_depend_on_the_default_dtype():
    model, plan = network(), PLAN | {"head": Scheme("nvfp4", "nvfp4", input_scale="calibrated")}
    x = torch.randn(7, 64)
    expected = ng.quantize_model(network(), plan, calibrate=lambda model: model(x))
    torch.set_default_dtype(torch.bfloat16)
    try:
        ng.quantize_model(model, plan, calibrate=lambda model: model(x))
    finally:
        torch.set_default_dtype(torch.float32)
    assert same_state(model, expected)


@pytest.mark.parametrize("gradients", [False, True])
def test_vmap_gives_each_sample_what_it_would_get_alone(gradients):
    model = ng.quantize_model(network(), {"down": ("fp8_tensor", "fp8_row")} | PLAN)
    x = torch.randn(5, 2, 64) * torch.tensor([[1], [30]])
    with torch.set_grad_enabled(gradients):
        assert torch.equal(torch.vmap(model, 1)(x), torch.stack([model(sample) for sample in x.unbind(1)]))
    each = torch.vmap(torch.func.grad(lambda row: model.up(row).sum()))(x[0])
    torch.testing.assert_close(each, model.up.weight.sum(0).expand(2, 64))
    with pytest.raises(NotImplementedError, match=r"'up' is quantized, so torch\.func cannot map over its weight"):
        torch.vmap(lambda w: torch.func.functional_call(model.up, {"weight": w}, x))(torch.ones(2, 160, 64))


def test_torchs_fused_encoder_calls_quantized_layers():
    block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    model, x = ng.quantize_model(nn.TransformerEncoder(block, 1), {"*linear?": PAIR}), torch.randn(2, 5, 32)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), model.train()(x))


@pytest.mark.parametrize("cast", [nn.Module.half, nn.Module.bfloat16, lambda model: model.type(torch.float16)])
def test_a_cast_changes_the_bias_and_nothing_quantized(cast):
    model = ng.quantize_model(network(), PLAN)
    before, after = copy.deepcopy(model.state_dict()), cast(model).state_dict()
    for name, value in before.items():
        expected = value.to(model.up.bias.dtype) if name.endswith("bias") else value
        assert after[name].dtype == expected.dtype
        assert torch.equal(after[name].view(torch.uint8), expected.view(torch.uint8))
    assert model.up.bias.dtype != torch.float32


@pytest.mark.parametrize("target", ["sm90", "gfx950", "gfx1250"])
def test_a_prepared_model_saves_plain_layouts_and_loads_into_any_other(target):
    plain, x = ng.quantize_model(network(), PLAN), torch.randn(7, 64)
    model = prepared(copy.deepcopy(plain), target)
    assert model.down.weight.layout != "plain"
    assert same_state(model, plain)
    for twin in (copy.deepcopy(model), through_torch_save(model, weights_only=False)):
        assert twin.down.weight.layout == model.down.weight.layout
        assert twin.down.weight.data.data_ptr() != model.down.weight.data.data_ptr()
        assert torch.equal(twin(x), plain(x))
    other = prepared(ng.quantize_model(network(1), PLAN), target)
    address = other.down.weight.data.data_ptr()
    with ng.use(target):
        other.load_state_dict(plain.state_dict())
    assert (other.down.weight.layout, other.down.weight.data.data_ptr()) == (model.down.weight.layout, address)
    assert torch.equal(other(x), plain(x))
    assert other.to("cpu").down.weight.layout == "plain"


def test_a_state_dict_survives_torch_and_safetensors():
    model, x = ng.quantize_model(network(), PLAN), torch.randn(7, 64)
    pickled = through_torch_save(model.state_dict(), weights_only=True)
    for state in (pickled, safetensors.torch.load(safetensors.torch.save(model.state_dict()))):
        other = ng.quantize_model(network(1), PLAN | {"up": Scheme("fp8_tensor", "fp8_row", input_scale=1.0)})
        other.load_state_dict(state)
        assert torch.equal(other(x), model(x))


def test_a_model_goes_through_the_meta_device():
    model, x = ng.quantize_model(network(), PLAN), torch.randn(7, 64)
    empty = copy.deepcopy(model).to("meta")
    assert empty(x.to("meta")).shape == (7, 10)
    filled = copy.deepcopy(empty).to_empty(device="cpu")
    filled.load_state_dict(model.state_dict())
    empty.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(filled(x), model(x))
    assert torch.equal(empty(x), model(x))


def test_loading_does_not_write_into_the_tensors_that_a_layer_was_made_from():
    weight, bias = ng.quantize(torch.randn(8, 32), "mxfp4"), torch.randn(8)
    values, kept = ng.dequantize(weight), bias.clone()
    ng.nn.Linear(weight, bias).load_state_dict(ng.nn.Linear(ng.quantize(-values, "mxfp4"), -bias).state_dict())
    assert torch.equal(ng.dequantize(weight), values)
    assert torch.equal(bias, kept)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda state: ng.quantize_model(network(), PLAN | {"*": ("int8_row", "mxfp4")}).state_dict(),
            "int8_row x mxfp4",
        ),
        (lambda state: network().state_dict(), "unquantized"),
        (lambda state: {k: v for k, v in state.items() if k != "down.weight_scale"}, "loaded together"),
        (lambda state: {k: v for k, v in state.items() if not k.startswith("head")}, "Missing.*head.weight_data"),
        (lambda state: {k: v for k, v in state.items() if k != "up.input_scale"}, "Missing.*up.input_scale"),
        (lambda state: state | {"down.input_scale": torch.ones(1)}, "Unexpected.*down.input_scale"),
        (lambda state: state | {"down.weight_data": state["down.weight_data"][:5]}, "'down': scale has shape"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused(change, cause):
    model = ng.quantize_model(network(), PLAN)
    with pytest.raises(RuntimeError, match=cause):
        model.load_state_dict(change(model.state_dict()))
