"""Quantized models under accelerate, peft, transformers and diffusers."""

import copy
import weakref

import accelerate
import peft
import pytest
import torch
import transformers
from accelerate.hooks import remove_hook_from_submodules
from diffusers.hooks import apply_group_offloading
from torch import nn

import narrowgemm as ng
import narrowgemm.integrations.diffusers
from harness.models import relative_error
from narrowgemm.nn import Scheme

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.arange(3, 11)[None]
INT8 = (None, "int8_row")
CPU = torch.device("cpu")


def language_model(kind=transformers.LlamaConfig, **config):
    torch.manual_seed(0)
    config = kind(**SIZES, intermediate_size=128, initializer_range=0.1, **config)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def stack(target=None):
    model = nn.Sequential(nn.Linear(128, 256), nn.Linear(256, 128, bias=False), nn.Linear(128, 128)).bfloat16()
    plan = {
        "0": ("fp8_row", "mxfp4"),
        "1": Scheme("fp8_tensor", "fp8_row", input_scale=0.0123),
        "2": Scheme("mxfp4", "mxfp4", smoothing=0.5, hadamard=32),
    }
    x = torch.randn(4, 128).bfloat16()
    ng.quantize_model(model, plan, calibrate=lambda model: model(x))
    with ng.use(target):
        return model.to("cpu"), x


OFFLOADS = {
    "cpu": lambda model, _: accelerate.cpu_offload(model, CPU),
    "buffers too": lambda model, _: accelerate.cpu_offload(model, CPU, offload_buffers=True),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "device map": lambda model, folder: accelerate.dispatch_model(
        model, {"0": "disk", "1": "disk", "2": "disk"}, offload_dir=folder
    ),
}


@pytest.mark.parametrize("target", [None, "sm90", "gfx950"])
@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloading_frees_the_weights_and_keeps_the_bits(offload, target, tmp_path):
    model, x = stack(target)
    expected, state = model(x).detach(), copy.deepcopy(model.state_dict())
    held = [weakref.ref(layer.weight.qtensor) for layer in model]
    OFFLOADS[offload](model, tmp_path)
    assert torch.equal(model(x), expected)
    assert torch.equal(model(x), expected)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert [weight() for weight in held] == [None] * 3
    on_disk = sum(file.stat().st_size for file in tmp_path.glob("*.dat"))
    assert on_disk <= sum(max(part.nbytes, 1) for part in state.values())
    assert torch.equal(model.state_dict()["0.weight_data"], state["0.weight_data"])
    remove_hook_from_submodules(model)
    assert torch.equal(model(x), expected)


def test_tied_quantized_weights_do_not_confuse_a_device_map(tmp_path):
    model = ng.quantize_model(nn.Sequential(*[nn.Linear(32, 32) for _ in range(4)]), {"*": INT8})
    model[1].weight, x = model[0].weight, torch.randn(3, 32)
    expected = model(x)
    accelerate.dispatch_model(model, {"0": "cpu", "1": "cpu", "2": "cpu", "3": "disk"}, offload_dir=tmp_path)
    assert torch.equal(model(x), expected)


def test_a_dispatched_model_is_quantized_unless_its_layers_are_offloaded(tmp_path):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(3, 32)
    expected = ng.quantize_model(copy.deepcopy(model), {"0": INT8})(x)
    accelerate.dispatch_model(model, {"0": "cpu", "1": "disk"}, offload_dir=tmp_path)
    with pytest.raises(ValueError, match="'1': it is offloaded"):
        ng.quantize_model(model, {"*": INT8})
    assert torch.equal(ng.quantize_model(model, {"0": INT8})(x), expected)
    assert model[0]._hf_hook.execution_device == "cpu"


@pytest.mark.parametrize(
    "offload",
    [
        lambda model, folder: accelerate.dispatch_model(model, {"0": "cpu", "1": "disk"}, offload_dir=folder),
        lambda model, _: accelerate.cpu_offload(model, CPU, preload_module_classes=["Sequential"]),
        lambda model, folder: apply_group_offloading(
            model, CPU, num_blocks_per_group=1, offload_to_disk_path=str(folder)
        ),
    ],
)
def test_an_offloaded_model_is_neither_loaded_into_nor_quantized(offload, tmp_path):
    """The hooks would bring the old values back, and diffusers leaves arbitrary ones in the parameters."""
    model = nn.Sequential(nn.Linear(32, 32), nn.ModuleList([nn.Sequential(nn.Linear(32, 32))]))
    ng.save(model.state_dict(), tmp_path / "model.safetensors")
    offload(model, tmp_path)
    with pytest.raises(ValueError, match="is offloaded"):
        ng.load_model(model, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"'1\.0\.0': it is offloaded"):
        ng.quantize_model(model, {"*": INT8})


def test_diffusers_group_offloading_keeps_the_bits():
    model, x = stack("gfx950")
    expected = model(x)
    apply_group_offloading(model, CPU, offload_type="leaf_level")
    assert torch.equal(model(x), expected)


def test_diffusers_group_offloading_to_the_disk_frees_the_weights_and_keeps_the_bits(tmp_path):
    model, x = stack("gfx950")
    expected, held = model(x).detach(), [weakref.ref(layer.weight.qtensor.data) for layer in model]
    apply_group_offloading(model, CPU, offload_type="leaf_level", offload_to_disk_path=str(tmp_path))
    assert [data() for data in held] == [None] * 3
    assert torch.equal(model(x), expected)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("kind", ["GPT2Config", "FalconConfig", "MambaConfig"])
def test_models_with_their_own_linear_layers_or_that_read_weights(kind):
    model = language_model(getattr(transformers, kind))
    expected = model(IDS).logits
    ng.quantize_model(model, {"*": INT8})
    assert not any(type(module).__name__ in ("Conv1D", "FalconLinear") for module in model.modules())
    assert relative_error(model(IDS).logits, expected) < 0.05


def test_tying_again_keeps_the_head_quantized():
    model = ng.quantize_model(language_model(tie_word_embeddings=True), {"*": INT8})
    expected = model(IDS).logits
    model.tie_weights()
    assert torch.equal(model(IDS).logits, expected)
    model.set_input_embeddings(nn.Embedding.from_pretrained(model.model.embed_tokens.weight.repeat(2, 1)))
    model.tie_weights()
    assert isinstance(model.lm_head, ng.nn.Linear)
    assert torch.equal(model(IDS).logits[..., :96], expected)
    assert model.lm_head.out_features == 192


def test_a_model_reports_its_dtype_its_bytes_and_what_stays_float(capsys):
    model = ng.quantize_model(language_model().bfloat16(), {"*_proj": ("fp8_row", "mxfp4")})
    assert "Quantized 76.6% of 53,440 weights. Left in floats: model.embed_tokens (11.5%), lm_head (11.5%)" in (
        capsys.readouterr().err
    )
    assert model.dtype == torch.bfloat16
    assert model.get_memory_footprint(return_buffers=False) == 40960 * 17 // 32 + 2 * (53440 - 40960)


def with_lora(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "safe_merge"),
    [
        ("LlamaConfig", {"target_modules": ["q_proj", "down_proj"]}, False),
        ("LlamaConfig", {"target_modules": ["v_proj"], "use_dora": True}, True),
        ("GPT2Config", {"target_modules": ["c_proj"]}, False),
    ],
)
def test_lora_trains_is_disabled_and_merges(kind, options, safe_merge, lora_first):
    def outcome(model):
        output = model.eval()(IDS, labels=IDS)
        output.loss.backward()
        return output.logits, torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    base = language_model(getattr(transformers, kind))
    logits, gradient = outcome(with_lora(copy.deepcopy(base), **options))
    plan = {f"*.{options['target_modules'][0]}": INT8, "*": INT8}
    quantized = ng.quantize_model(copy.deepcopy(base), {"*": INT8})
    without = quantized(IDS).logits
    model = ng.quantize_model(with_lora(base, **options), plan) if lora_first else with_lora(quantized, **options)
    for actual, expected in zip(outcome(model), (logits, gradient), strict=True):
        assert relative_error(actual, expected) < 0.05
    assert relative_error(without, logits) > 0.1
    with model.disable_adapter():
        assert torch.equal(model(IDS).logits, without)
    assert relative_error(model.merge_and_unload(safe_merge=safe_merge)(IDS).logits, logits) < 0.05
