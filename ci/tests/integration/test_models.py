"""Real model classes from transformers and diffusers, and peers' checkpoints inside them."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, DeepseekV3Config, GptOssConfig, LlamaConfig

import narrowgemm as ng
from benchmarks import models_smollm
from benchmarks.models_checks import checking, relative_error
from benchmarks.models_speed import WAN_PLANS
from benchmarks.models_wan import block_arguments, wan
from harness import on
from narrowgemm._cli import main
from narrowgemm.backend import journal

GOLDEN = Path(__file__).parents[2] / "golden"
CHECKPOINTS = Path(__file__).parents[3] / "packages/narrowgemm/tests/checkpoints"
IDS = torch.arange(3, 20)[None]
TINY = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 32}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def empty_model(folder):
    with init_empty_weights():
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()


@pytest.mark.parametrize(
    ("name", "activations", "tolerance"),
    [
        ("quark_fp8", "fp8_tensor", 0.06),
        ("quark_int4_wo_128", None, 0.01),
        ("quark_mxfp4", "mxfp4", 0.25),
        ("ct_fp8_dynamic", "fp8_row", 0.06),
        ("ct_mxfp4", "mxfp4", 0.25),
        ("ct_w4a16", None, 0.01),
        ("ct_w8a8", "int8_row", 0.03),
        ("ct_mixed", "fp8_group128", 0.06),
    ],
)
def test_a_peers_checkpoint_runs_in_its_model(name, activations, tolerance):
    """The float twin has the same weights, so `tolerance` is the noise of quantizing activations."""
    model = ng.load_model(empty_model(CHECKPOINTS / name), CHECKPOINTS / name)
    down = model.model.layers[0].mlp.down_proj
    assert (down.activations, down.input_scale is not None) == (activations, name == "quark_fp8")
    with checking(model) as findings:
        logits = model(IDS).logits
    assert (len(findings.shares), logits.dtype) == (7, torch.bfloat16)
    twin, tensors = empty_model(CHECKPOINTS / name), ng.load(CHECKPOINTS / name)
    floats = {key: ng.dequantize(q, torch.bfloat16) if isinstance(q, ng.QTensor) else q for key, q in tensors.items()}
    twin.load_state_dict({key: value for key, value in floats.items() if "input_scale" not in key}, assign=True)
    assert relative_error(logits, twin(IDS).logits) < tolerance
    assert model.generate(IDS, max_new_tokens=2, min_new_tokens=2).shape == (1, 19)


@pytest.mark.parametrize(
    ("packed", "method"), [("reorder", "reorder"), ("order", "order"), ("channel_reorder", "reorder")]
)
def test_each_of_quarks_int4_packings(tmp_path, packed, method):
    with np.load(GOLDEN / "int4.npz") as vectors:
        words, values = torch.from_numpy(vectors[f"quark_int4_{packed}"]), torch.from_numpy(vectors["values"])
    per_channel = "channel" in packed
    scale = torch.rand(16) if per_channel else torch.rand(2, 16)
    spec = {"qscheme": "per_channel", "ch_axis": 0} if per_channel else {"qscheme": "per_group", "group_size": 128}
    config = {"export": {"pack_method": method}, "global_quant_config": {"weight": spec | {"dtype": "int4"}}}
    save_file({"up.weight": words.contiguous(), "up.weight_scale": scale}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config | {"quant_method": "quark"}}))
    expected = values * (scale[:, None] if per_channel else scale.T.repeat_interleave(128, 1))
    assert torch.equal(ng.dequantize(ng.load(tmp_path)["up.weight"]), expected)


def test_quarks_per_token_scheme_with_a_quantized_cache(tmp_path):
    tensors = load_file(CHECKPOINTS / "ct_fp8_dynamic/model.safetensors")
    tensors = {name: tensor.flatten() if "scale" in name else tensor for name, tensor in tensors.items()}
    save_file(
        tensors | {"model.layers.0.self_attn.k_proj.output_scale": torch.ones(())}, tmp_path / "model.safetensors"
    )
    config = json.loads((CHECKPOINTS / "quark_fp8/config.json").read_text())
    quark = config["quantization_config"]
    layer = quark["global_quant_config"]
    quark["layer_quant_config"] = quark["kv_cache_quant_config"] = {
        "*k_proj": layer | {"output_tensors": {"dtype": "fp8"}}
    }
    layer["weight"] |= {"qscheme": "per_channel", "ch_axis": 0}
    layer["input_tensors"] |= {"qscheme": "per_channel", "ch_axis": 1, "is_dynamic": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="KV cache stays unquantized"):
        model = ng.load_model(empty_model(tmp_path), tmp_path)
    twin = ng.load_model(empty_model(tmp_path), CHECKPOINTS / "ct_fp8_dynamic")
    assert torch.equal(model(IDS).logits, twin(IDS).logits)


def test_gpt_oss_experts_have_transformers_own_values(tmp_path):
    with np.load(GOLDEN / "gptoss.npz") as vectors:
        blocks, scales, expected = (torch.from_numpy(vectors[name]) for name in ("blocks", "scales", "dequant"))
    sizes = {"hidden_size": 96, "intermediate_size": 32, "num_local_experts": 2, "num_experts_per_tok": 1}
    source = AutoModelForCausalLM.from_config(GptOssConfig(**TINY, **sizes, head_dim=16), dtype=torch.bfloat16)
    state, experts = source.state_dict(), "model.layers.0.mlp.experts"
    down = ng.quantize(state.pop(f"{experts}.down_proj").mT, "mxfp4")
    del state[f"{experts}.gate_up_proj"]
    state |= {
        f"{experts}.down_proj_blocks": down.data.unflatten(-1, (-1, 16)),
        f"{experts}.down_proj_scales": down.scale,
    }
    state |= {f"{experts}.gate_up_proj_blocks": blocks.repeat(1, 8, 1, 1)}
    save_file(state | {f"{experts}.gate_up_proj_scales": scales.repeat(1, 8, 1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "mxfp4"}}))
    assert torch.equal(ng.dequantize(ng.load(tmp_path)[f"{experts}.gate_up_proj.weight"]).mT, expected.repeat(1, 1, 8))
    with pytest.warns(UserWarning, match="no grouped GEMM"):
        loaded = ng.load_model(source, tmp_path).get_submodule(experts)
    assert torch.equal(loaded.gate_up_proj.float(), expected.repeat(1, 1, 8))
    assert torch.equal(loaded.down_proj.float(), ng.dequantize(down).mT)
    assert source(IDS).logits.shape == (1, 17, 32)


def test_deepseeks_experts_run_quantized_and_match_transformers_fused_ones(tmp_path):
    sizes = {"hidden_size": 160, "moe_intermediate_size": 48, "q_lora_rank": 32, "kv_lora_rank": 32}
    routing = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    config = DeepseekV3Config(**TINY | {"num_key_value_heads": 2}, **sizes, **routing, first_k_dense_replace=0)
    source = AutoModelForCausalLM.from_config(config).eval()
    source.save_pretrained(tmp_path)
    fused = source.model.layers[0].mlp.experts
    separate = ng.load_model(empty_model(tmp_path), tmp_path).model.layers[0].mlp.experts
    routed = (torch.randn(9, 160), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2))
    torch.testing.assert_close(separate(*routed), fused(*routed), rtol=1e-5, atol=1e-7)

    tensors = load_file(tmp_path / "model.safetensors") | {"model.layers.61.enorm.weight": torch.ones(160)}
    for name in [name for name in tensors if "_proj" in name]:
        q = ng.quantize(tensors[name], "fp8_block128")
        tensors |= {name: q.data, f"{name}_scale_inv": q.scale}
    config.quantization_config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    config.save_pretrained(tmp_path)
    save_file(tensors | {"stray": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="'stray' is in the checkpoint"):
        ng.load_model(source, tmp_path)
    assert source.model.layers[0].mlp.experts is fused
    save_file(tensors, tmp_path / "model.safetensors")
    model = ng.load_model(empty_model(tmp_path), tmp_path)
    experts = model.model.layers[0].mlp.experts
    with checking(experts) as findings:
        assert relative_error(experts(*routed), fused(*routed)) < 0.1
    assert (len(findings.shares), experts[3].down_proj.activations) == (12, "fp8_group128")
    assert relative_error(model(IDS).logits, source(IDS).logits) < 0.1


@pytest.mark.parametrize("head", [None, ["fp8_row", "fp8_row"]])
def test_a_sharded_tied_model_converts_and_saves_as_it_quantizes(tmp_path, head):
    config = LlamaConfig(**TINY, hidden_size=64, intermediate_size=96, tie_word_embeddings=True)
    model, plan = AutoModelForCausalLM.from_config(config), {"lm_head": head, "*": ["fp8_row", "mxfp4"]}
    model.save_pretrained(tmp_path / "float", max_shard_size="40KB")
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    assert main(["convert", str(tmp_path / "float"), str(tmp_path / "converted"), f"--plan={tmp_path}/plan.json"]) == 0
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "converted")
    expected = ng.quantize_model(model, plan)(IDS).logits
    model.save_pretrained(tmp_path / "saved", max_shard_size="10KB")
    for folder in (tmp_path / "converted", tmp_path / "saved"):
        assert torch.equal(ng.load_model(empty_model(folder), folder)(IDS).logits, expected)


def test_wan_runs_with_a_mixed_plan():
    model, inputs = wan(small=True, blocks=2)
    expected = model(*inputs).sample
    plan = {f"blocks.{pattern}": pair for pattern, pair in WAN_PLANS["mixed MX"].items()}
    with checking(ng.quantize_model(model, plan)) as findings:
        sample = model(*inputs).sample
    activations = [layer.activations for layer in model.modules() if isinstance(layer, ng.nn.Linear)]
    assert (activations.count("mxfp4"), activations.count("mxfp8"), len(findings.shares)) == (14, 6, 20)
    assert (sample.dtype, model.dtype) == (torch.bfloat16, torch.bfloat16)
    assert 0 < relative_error(sample, expected) < 0.15


@pytest.fixture
def wan_block():
    model, inputs = wan(small=True)
    arguments, block = block_arguments(model, inputs), ng.quantize_model(model.blocks[0], WAN_PLANS["mixed MX"])
    return block, arguments, block(*arguments)


@on("gfx950")
def test_a_wan_block_runs_on_the_flydsl_kernels(wan_block, machine):
    block, arguments, expected = wan_block
    arguments = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(machine.device), arguments)
    with ng.use(backend="flydsl"), checking(block.to(machine.device)) as findings, journal() as ran:
        actual = block(*arguments)
    assert sorted(findings.kernels) == ["flydsl.gfx950.a4w4"] * 7 + ["flydsl.gfx950.a8w4"] * 3
    assert all(choice.kernel.backend != "reference" for choice in ran)
    assert block.ffn.net[2].weight.layout == "aiter_gfx950"
    print(f"{findings}; differs from the CPU's by {relative_error(actual, expected):.3%}")
    assert relative_error(actual, expected) < 0.01


@pytest.mark.exhaustive
def test_smollm2_keeps_its_perplexity_in_fp8():
    model = AutoModelForCausalLM.from_pretrained(models_smollm.MODEL, dtype=torch.float32)
    ids = models_smollm.tokens(models_smollm.MODEL)
    quantized = ng.quantize_model(copy.deepcopy(model), {"lm_head": None, "*": ("fp8_row", "fp8_row")})
    assert 1 < (quantized(ids, labels=ids).loss - model(ids, labels=ids).loss).exp() < 1.05
