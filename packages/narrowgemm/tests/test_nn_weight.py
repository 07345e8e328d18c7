"""`layer.weight` stands for the float weight: reads see its values, and writes quantize it again."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import prune

import narrowgemm as ng
from narrowgemm.nn import Scheme

PAIR = ("fp8_row", "mxfp4")
MODES = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])


def model_of(scheme=PAIR, dtype=torch.float32, target=None):
    model = ng.quantize_model(nn.Sequential(nn.Linear(128, 64, dtype=dtype)), {"0": scheme}, progress=False)
    with ng.use(target):
        return model.to("cpu")


def requantized(values, format="mxfp4"):
    return ng.dequantize(ng.quantize(values, format), values.dtype)


READS = {
    "product": lambda w: torch.ones(3, 128, dtype=w.dtype) @ w.T,
    "linear": lambda w: nn.functional.linear(torch.ones(3, 128, dtype=w.dtype), w),
    "concatenation": lambda w: torch.cat([w, w.data]),
    "cast": lambda w: w.float(),
    "slices": lambda w: w[3:9, ::2].T.reshape(-1)[5:],
    "chunks": lambda w: w.chunk(2)[1].contiguous(),
    "embedding": lambda w: nn.functional.embedding(torch.tensor([5, 2]), w),
    "norm": lambda w: w.norm(dim=1),
    "bits": lambda w: w.view(torch.int16),
    "list": lambda w: torch.tensor(w[2].tolist()),
    "numpy": lambda w: torch.tensor(w.detach().cpu().float().numpy()),
    "like": torch.zeros_like,
    "copy": lambda w: torch.empty(64, 128).copy_(w),
    "scratch copy": lambda w: w.clone().add_(0.001).mul_(3),
    "pickled view": lambda w: pickle.loads(pickle.dumps(w[1])),
}


@MODES
@pytest.mark.parametrize("read", READS)
def test_a_read_gets_the_float_values(read, mode):
    weight = model_of(dtype=torch.bfloat16, target="gfx950")[0].weight
    values = ng.dequantize(weight.plain(), torch.bfloat16)
    with mode():
        actual, expected = READS[read](weight), READS[read](values)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert torch.equal(actual, expected)
    torch.testing.assert_close(weight, values, rtol=0, atol=0)


def add_through_data(weight):
    weight.data += 0.25


def assign_data(weight):
    weight.data = weight.data.flip(0)


WRITES = {
    "add": add_through_data,
    "assign": assign_data,
    "copy": lambda w: w.data.copy_(torch.arange(128.0)),
    "row": lambda w: w.__setitem__(3, 2.0),
    "mask": lambda w: w.__setitem__(w > 0, 0.5),
    "view of a view": lambda w: w.T[4:9].mul_(8),
    "out": lambda w: torch.neg(w, out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 3.0),
    "init": lambda w: nn.init.constant_(w, 0.3),
}


@MODES
@pytest.mark.parametrize("write", WRITES)
def test_a_write_quantizes_again(write, mode):
    layer, x = model_of(target="gfx950")[0], torch.randn(3, 128)
    expected = ng.dequantize(layer.weight)
    WRITES[write](expected)
    with mode():
        WRITES[write](layer.weight)
        assert torch.equal(ng.dequantize(layer.weight), requantized(expected))
        assert torch.equal(layer(x), ng.nn.Linear(ng.quantize(expected, "mxfp4"), layer.bias, activations="fp8_row")(x))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data.fill_(torch.nan),
        lambda w: w[0].div_(0),
        lambda w: setattr(w, "data", torch.ones(3, 128)),
        lambda w: setattr(w, "data", torch.ones(64, 128, dtype=torch.int8)),
        lambda w: w.t_(),
    ],
)
def test_a_write_that_cannot_be_quantized_names_the_layer_and_changes_nothing(write):
    weight = model_of()[0].weight
    before = ng.dequantize(weight)
    with pytest.raises((ValueError, RuntimeError), match="layer '0'"):
        write(weight)
    assert torch.equal(weight, before)


def add_to_a_copy(weight, change):
    copy = weight.data.clone()
    copy += change
    weight.data = copy


MERGES = {
    "in place": lambda weight, change: weight.data.add_(change),
    "through a copy": add_to_a_copy,
    "assigned": lambda weight, change: setattr(weight, "data", weight.data + change),
}
FORMATS = ["fp8_row", "fp8_block128", "mxfp8", "int8_row", "mxfp4", "nvfp4", "int4:float32:1x32:zero_point"]
EACH_KIND_OF_GRID = pytest.mark.parametrize(
    "scheme",
    [*(Scheme(None, name) for name in FORMATS), Scheme("mxfp4", "mxfp4", hadamard=32)],
    ids=[*FORMATS, "rotated"],
)


def floats_and_weight(scheme):
    floats = torch.randn(256, 512) * (0.5 * torch.randn(512)).exp()
    model = nn.Sequential(nn.Linear(512, 256))
    model[0].weight.data = floats.clone()
    return floats, ng.quantize_model(model, {"0": scheme}, progress=False)[0].weight


@EACH_KIND_OF_GRID
@pytest.mark.parametrize("merge", MERGES)
def test_a_change_far_smaller_than_the_steps_is_kept_and_can_be_taken_back(scheme, merge):
    floats, weight = floats_and_weight(scheme)
    before = weight.dequantize()
    error = (before - floats).std()
    change = 0.1 * error * torch.randn(256, 4) @ torch.randn(4, 512)
    MERGES[merge](weight, change)
    assert ((weight - before) * change).sum() / change.square().sum() == pytest.approx(1, abs=0.1)
    assert (noise := (weight - before).std()) < error
    MERGES[merge](weight, -change)
    assert ((weight - before) * change).sum() / change.square().sum() == pytest.approx(0, abs=0.2)
    assert (weight - before).std() < noise


@EACH_KIND_OF_GRID
def test_floats_near_those_that_were_quantized_are_rounded_to_nearest(scheme):
    floats, weight = floats_and_weight(scheme)
    floats += 0.001 * torch.randn_like(floats)
    weight.copy_(floats)
    nearest = ng.quantize(floats, scheme.weights, hadamard=scheme.hadamard)
    assert torch.equal(ng.dequantize(weight.qtensor), ng.dequantize(nearest))


def test_no_write_is_lost_through_numpy_and_no_codes_leak_through_safetensors():
    weight = model_of()[0].weight
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 1
    with pytest.raises((RuntimeError, ValueError)):
        safetensors.torch.save({"weight": weight})


def test_a_checkpoints_own_scales_survive_casts_and_a_backup():
    loose = ng.quantize(torch.randn(64, 128), "int8_row", scale=torch.full((64, 1), 0.0771))
    weight = ng.nn.Linear(loose, dtype=torch.bfloat16).weight
    weight.data = weight.data.to(torch.float32)  # as peft's prepare_model_for_kbit_training does
    assert weight.dtype == torch.float32
    backup = weight.detach().clone()
    weight.mul_(1).zero_().copy_(backup)
    assert torch.equal(weight.scale, loose.scale)
    assert torch.equal(weight.qtensor.data, loose.data)


def test_the_weight_is_a_float_parameter_that_reports_its_stored_bytes():
    model = model_of(dtype=torch.float16)
    weight = next(model.parameters())
    assert (weight.dtype, weight.shape, weight.requires_grad) == (torch.float16, (64, 128), False)
    assert (weight.format, weight.layout, weight.scale.shape) == ("mxfp4", "plain", (64, 4))
    assert weight.nbytes == weight.numel() * weight.element_size() == 64 * (64 + 4)
    assert model.bfloat16()[0].weight is weight
    assert weight.dtype == torch.bfloat16


def test_assigning_a_parameter_quantizes_floats_and_shares_a_like_weight():
    layer, other, floats = model_of()[0], model_of()[0], nn.Parameter(torch.randn(64, 128))
    layer.weight = floats
    assert torch.equal(layer.weight, requantized(floats.detach()))
    layer.weight = other.weight
    assert layer.weight is other.weight
    layer.weight = model_of(("fp8_row", "fp8_row"))[0].weight
    assert layer.weight.format == "mxfp4"


def test_functional_call_takes_parameters_a_state_dict_or_floats():
    model, other, x = model_of(target="gfx950"), model_of(target="sm90"), torch.randn(3, 128)
    own = model(x)
    cloned = {name: value.detach().clone() for name, value in other.named_parameters()}
    floats = {"0.weight": ng.dequantize(other[0].weight), "0.bias": other[0].bias}
    for tensors in (dict(other.named_parameters()), cloned, other.state_dict(), floats):
        assert torch.equal(functional_call(model, tensors, x), other(x))
    assert torch.equal(model(x), own)


def test_functional_call_follows_the_rotation_of_the_weight_that_it_is_given():
    plain, rotated, x = model_of(), model_of(Scheme(*PAIR, hadamard=32)), torch.randn(3, 128)
    with torch.no_grad():
        for model, other in ((plain, rotated), (rotated, plain)):
            assert torch.equal(functional_call(model, dict(other.named_parameters()), x), other(x))


def test_floats_that_accelerate_puts_in_a_weights_place_are_used_and_saved():
    model, other, values, x = model_of(), model_of(), torch.randn(64, 128), torch.randn(3, 128)
    model[0]._parameters["weight"] = type(model[0].weight)(values, requires_grad=False)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other[0].weight, requantized(values))
    assert torch.equal(other(x), model(x))


def test_loading_into_the_meta_device_raises_and_is_not_lost():
    with pytest.raises(RuntimeError, match="assign=True"), pytest.warns(UserWarning, match="meta"):
        model_of().to("meta").load_state_dict(model_of().state_dict())


def test_pruning_reaches_the_product():
    layer = model_of()[0]
    prune.custom_from_mask(layer, "weight", torch.zeros(64, 128))
    assert torch.equal(layer(torch.randn(128)), layer.bias)


@pytest.mark.parametrize("scheme", [PAIR, (None, "int4_group128"), Scheme("mxfp4", "mxfp4", hadamard=32)])
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_pass_straight_through_the_quantizer(scheme, autocast):
    layer, x, grad = model_of(scheme)[0], torch.randn(2, 3, 128, requires_grad=True), torch.randn(2, 3, 64)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        actual, expected = layer(x).add_(1), nn.functional.linear(x, layer.weight, layer.bias)
    assert actual.dtype == expected.dtype
    gradients = [torch.autograd.grad(y, (x, layer.bias), grad.to(y.dtype)) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, **({"rtol": 2**-7, "atol": 1e-6} if autocast else {}))


def test_torch_func_differentiates_a_layer():
    layer = model_of()[0]
    torch.testing.assert_close(torch.func.grad(lambda x: layer(x).sum())(torch.randn(128)), layer.weight.sum(0))


def test_backward_raises_for_a_weight_that_wants_a_gradient():
    y = model_of().requires_grad_()(torch.randn(3, 128))
    with pytest.raises(RuntimeError, match="layer '0' has no gradient for its weight"):
        y.sum().backward()


@pytest.mark.parametrize("option", [{"activation_rounding": "ceil"}, {"fast_accum": True}, {"batch_invariant": True}])
def test_a_state_dict_saved_with_other_options_is_refused(option):
    saved = model_of(Scheme("mxfp4", "mxfp4", **option)).state_dict()
    with pytest.raises(RuntimeError, match=f"saved with {next(iter(option))}"):
        model_of(("mxfp4", "mxfp4")).load_state_dict(saved)


def test_a_float_model_refuses_a_quantized_state_dict_even_when_not_strict():
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        nn.Sequential(nn.Linear(128, 64)).load_state_dict(model_of().state_dict(), strict=False)


def test_a_state_dict_of_the_first_release_loads():
    """narrowgemm 0.1 wrote the file for this model and plan, with an input "x" and its output "y"."""
    state = safetensors.torch.load_file(Path(__file__).with_name("data") / "state_dict_0.1.safetensors")
    x, y = state.pop("x"), state.pop("y")
    plan = {
        "0": Scheme("fp8_tensor", "fp8_row", input_scale=1.0),
        "1": Scheme("mxfp4", "mxfp4", activation_rounding="ceil", weight_rounding="floor", batch_invariant=True),
        "2": (None, "int4_group128"),
    }
    model = ng.quantize_model(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 4, False)), plan)
    model.load_state_dict(state)
    assert torch.equal(copy.deepcopy(model)(x), y)
