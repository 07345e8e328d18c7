"""Other projects' checkpoints, and our own of version 1, inside transformers' model classes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import narrowgemm as ng
from harness.models import checking, relative_error
from narrowgemm.integrations.transformers import NarrowgemmConfig

GOLDEN = Path(__file__).parents[2] / "golden"
CHECKPOINTS = Path(__file__).parents[3] / "packages/narrowgemm/tests/checkpoints"
VERSION_1 = CHECKPOINTS / "version1"
IDS = torch.arange(3, 20)[None]
TINY = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 32}
EXPERTS = "model.layers.0.mlp.experts"
GEMM_KERNELS = {kernel.name for kernel in ng.backend.kernels() if isinstance(kernel, ng.backend.GemmKernel)}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def empty_model(folder):
    with init_empty_weights():
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()


def loaded(folder):
    return ng.load_model(empty_model(folder), folder)


def pretrained(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=NarrowgemmConfig(), **options)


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
    model = loaded(CHECKPOINTS / name)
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


@pytest.mark.parametrize(
    ("name", "against", "tolerance"),
    [
        ("awq_gemm", "logits_dequant", 0.003),
        ("ct_nvfp4", "logits", 0.2),
        ("ct_mxfp4_hadamard", "logits", 0.05),
        ("gpt_oss_mxfp4", "logits_dequant", 0.02),
        ("qwen3_moe_ct_w4a16", "logits_dequant", 0.02),
        ("qwen3_moe_ct_fp8_block", "logits", 0.1),
    ],
)
def test_a_peers_logits_are_matched_and_saved_again(tmp_path, name, against, tolerance):
    """Quantized activations round differently in the peer, which works in bf16; `tolerance` is that noise."""
    with np.load(CHECKPOINTS / name / "expected.npz") as expected:
        ids, theirs = torch.from_numpy(expected["input_ids"]), torch.from_numpy(expected[against])
    first, second = loaded(CHECKPOINTS / name), pretrained(CHECKPOINTS / name)
    logits = first(ids).logits
    assert relative_error(logits, theirs) < tolerance
    assert torch.equal(second(ids).logits, logits)
    if "moe" in name or "oss" in name:
        mlp = second.model.layers[0].mlp
        assert [isinstance(child, ng.nn.Experts) for child in mlp.children()].count(True) == 1
        assert not any(isinstance(child, ng.nn.Linear) for child in mlp.modules())
    for number, model in enumerate((first, second)):
        model.save_pretrained(folder := tmp_path / str(number))
        assert torch.equal(AutoModelForCausalLM.from_pretrained(folder)(ids).logits, logits)
        assert torch.equal(loaded(folder)(ids).logits, logits)


@pytest.mark.parametrize("name", ["gpt_oss_mxfp4", "qwen3_moe_ct_w4a16", "qwen3_moe_ct_fp8_block"])
def test_no_peers_experts_fall_to_the_general_kernel_on_hopper(name):
    experts = loaded(CHECKPOINTS / name).get_submodule(EXPERTS)
    for tokens in (1, 300):
        x, ids = torch.ones(tokens, experts.hidden_dim).bfloat16(), torch.zeros(tokens, 2, dtype=torch.int32)
        with ng.use("sm90"):
            steps = ng.explain(x, experts.to("cpu").prepared, ids, torch.ones(tokens, 2)).steps
        assert [step.backend for step in steps if step.kernel in GEMM_KERNELS] == ["gluon", "gluon"]


@pytest.mark.parametrize(
    ("stored", "ours"),
    [
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, True),
        ({"quant_method": "quark"}, True),
        ({"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}, False),
    ],
)
def test_with_no_config_we_open_only_what_transformers_cannot(stored, ours):
    """It does not know ModelOpt, and lacks Quark's package here, but has a quantizer of its own for fp8."""
    config = AutoConfig.from_pretrained(CHECKPOINTS / "quark_fp8")
    config.quantization_config |= stored
    if ours:
        model = AutoModelForCausalLM.from_pretrained(CHECKPOINTS / "quark_fp8", config=config)
        assert torch.equal(model(IDS).logits, loaded(CHECKPOINTS / "quark_fp8")(IDS).logits)
    else:
        quantizer = transformers.modeling_utils.get_hf_quantizer(config, None, None, True, {})[0]
        assert type(quantizer).__name__ == "FineGrainedFP8HfQuantizer"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({f"{EXPERTS}.1.up_proj.weight_scale": None}, r"experts.1.up_proj': its weight_scale is missing"),
        ({f"{EXPERTS}.3.down_proj": None}, r"down_proj is \[3, 128, 256\] in the checkpoint"),
        ({f"{EXPERTS}.3.up_proj": None}, "cannot be made from"),
        ({f"{EXPERTS}.3.up_proj": None, f"{EXPERTS}.3.up_proj.weight": torch.ones(256, 128)}, "is unquantized"),
        ({"model.layers.0.self_attn.q_proj": None}, "q_proj.weight' is in the model but not in the checkpoint"),
    ],
)
def test_damaged_experts_and_missing_layers_are_refused(tmp_path, change, cause):
    shutil.copytree(CHECKPOINTS / "qwen3_moe_ct_w4a16", tmp_path, dirs_exist_ok=True)
    tensors = load_file(CHECKPOINTS / "qwen3_moe_ct_w4a16/model.safetensors")
    kept = {name: x for name, x in tensors.items() if not name.startswith(tuple(change))}
    save_file(kept | {name: x for name, x in change.items() if x is not None}, tmp_path / "model.safetensors")
    for opened in (loaded, pretrained):
        with pytest.raises(ValueError, match=cause):
            opened(tmp_path)


@pytest.mark.parametrize("extra", ["mlp.act_fn.scales", "mlp.scaled_act.scales"])
def test_a_tensor_that_a_peer_added_to_a_block_is_refused(tmp_path, extra):
    """AWQ divides some models' activations by such scales, so leaving them out would give wrong results."""
    shutil.copytree(CHECKPOINTS / "awq_gemm", tmp_path, dirs_exist_ok=True)
    tensors = load_file(CHECKPOINTS / "awq_gemm/model.safetensors")
    save_file(tensors | {f"model.layers.0.{extra}": torch.rand(256)}, tmp_path / "model.safetensors")
    for opened in (loaded, pretrained):
        with pytest.raises(ValueError, match=f"{extra}' is in the checkpoint"):
            opened(tmp_path)


def test_gpt_oss_experts_have_transformers_own_values(tmp_path):
    with np.load(GOLDEN / "gptoss.npz") as vectors:
        blocks, scales, expected = (torch.from_numpy(vectors[name]) for name in ("blocks", "scales", "dequant"))
    save_file({"up_blocks": blocks, "up_scales": scales}, tmp_path / "model.safetensors")
    assert torch.equal(ng.dequantize(ng.load(tmp_path)["up.weight"]).mT, expected)


def as_fp8_checkpoint(model, folder, format, config, wanted, tensors=None):
    """Quantizes the stored matrices whose names hold one of `wanted`, as a peer would. Returns their float values."""
    model.save_pretrained(folder)
    tensors = tensors or load_file(folder / "model.safetensors")
    floats = dict(tensors)
    for number, name in enumerate([name for name in tensors if any(part in name for part in wanted)]):
        q = ng.quantize(tensors[name], format)
        tensors |= {name: q.data, f"{name}_scale_inv": q.scale}
        floats[name] = ng.dequantize(q)
        if config.get("activation_scheme") == "static":
            tensors[name.replace("weight", "input_scale")] = torch.tensor(0.01 + number / 1000)
    save_file(tensors, folder / "model.safetensors")
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"quantization_config": {"quant_method": "fp8"} | config}))
    return floats


def check_stacked(experts, floats, prefix, names=("gate_proj", "up_proj", "down_proj")):
    gate, up, down = (torch.stack([floats[f"{prefix}.{e}.{name}.weight"] for e in range(4)]) for name in names)
    assert torch.equal(ng.dequantize(experts.gate_up_proj.qtensor), torch.cat([gate, up], 1))
    assert torch.equal(ng.dequantize(experts.down_proj.qtensor), down)


@pytest.mark.parametrize(("inner", "format"), [(128, "fp8_block128"), (48, "fp8_group128")])
def test_deepseeks_blocks_stack_exactly_and_its_draft_layer_is_skipped(tmp_path, inner, format):
    sizes = {"hidden_size": 160, "moe_intermediate_size": inner, "q_lora_rank": 32, "kv_lora_rank": 32}
    routing = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    config = transformers.DeepseekV3Config(**TINY, **sizes, **routing, first_k_dense_replace=0)
    source = AutoModelForCausalLM.from_config(config).eval()
    floats = as_fp8_checkpoint(source, tmp_path, "fp8_block128", {"weight_block_size": [128, 128]}, ["_proj"])
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    tensors |= {name.replace("layers.0", "layers.61"): x.clone() for name, x in tensors.items() if "layers.0" in name}
    save_file(tensors | {"stray": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="'stray' is in the checkpoint"):
        ng.load_model(source, tmp_path)
    assert not isinstance(source.get_submodule(EXPERTS), ng.nn.Experts)
    save_file(tensors, tmp_path / "model.safetensors")
    for model in (loaded(tmp_path), pretrained(tmp_path)):
        experts = model.get_submodule(EXPERTS)
        check_stacked(experts, floats, EXPERTS)
        assert (experts.activations, experts.scheme.weights) == ("fp8_group128", format)
        assert relative_error(model(IDS).logits, source(IDS).logits) < 0.1


def test_a_layer_that_the_class_calls_spare_is_kept_if_the_model_has_it():
    """GLM-4.5 has 92 layers, but its class lists layer 46, the smaller model's draft layer, as spare."""
    name = "qwen3_moe_ct_w4a16"
    expected, model = loaded(CHECKPOINTS / name)(IDS).logits, empty_model(CHECKPOINTS / name)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.0.*"]
    assert torch.equal(ng.load_model(model, CHECKPOINTS / name)(IDS).logits, expected)


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_mixtrals_names_load_and_each_tensor_scale_is_kept(tmp_path, kind):
    config = transformers.MixtralConfig(**TINY, hidden_size=32, intermediate_size=48, num_local_experts=4)
    source = AutoModelForCausalLM.from_config(config).eval()
    floats = as_fp8_checkpoint(source, tmp_path, "fp8_tensor", {"activation_scheme": kind}, ["experts"])
    for model in (loaded(tmp_path), pretrained(tmp_path)):
        experts = model.get_submodule(EXPERTS)
        check_stacked(experts, floats, "model.layers.0.block_sparse_moe.experts", ("w1", "w3", "w2"))
        assert experts.activations == {"static": "fp8_tensor", "dynamic": "fp8_row"}[kind]
        assert relative_error(model(IDS).logits, source(IDS).logits) < 0.05
    if kind == "static":
        stored = load_file(tmp_path / "model.safetensors")
        scales = [
            [x for name, x in stored.items() if "input" in name and ("w2" in name) == down and "experts" in name]
            for down in (False, True)
        ]
        assert experts.input_scales.tolist() == [max(group).item() for group in scales]


def test_modelopts_nvfp4_experts_keep_each_global_scale(tmp_path):
    config = transformers.MixtralConfig(**TINY, hidden_size=32, intermediate_size=48, num_local_experts=4)
    config.quantization_config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    config.save_pretrained(tmp_path)
    source = AutoModelForCausalLM.from_config(config).eval()
    source.save_pretrained(tmp_path / "float")
    tensors, floats = load_file(tmp_path / "float/model.safetensors"), {}
    for name in [name for name in tensors if "experts" in name]:
        q = ng.quantize(tensors[name], "nvfp4")
        tensors |= {name: q.data, f"{name}_scale": q.scale, f"{name}_scale_2": q.global_scale}
        tensors[name.replace("weight", "input_scale")], floats[name] = torch.tensor(0.002), ng.dequantize(q)
    save_file(tensors, tmp_path / "model.safetensors")
    model = pretrained(tmp_path)
    check_stacked(model.get_submodule(EXPERTS), floats, "model.layers.0.block_sparse_moe.experts", ("w1", "w3", "w2"))
    assert relative_error(model(IDS).logits, source(IDS).logits) < 0.05
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(loaded(tmp_path / "saved")(IDS).logits, model(IDS).logits)


def test_llama4s_experts_stack_from_a_quantizers_separate_ones(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "intermediate_size_mlp": 32, "head_dim": 16}
    source = transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**TINY, **sizes, num_local_experts=4)).eval()
    tensors, prefix = dict(source.state_dict()), "model.layers.0.feed_forward.experts"
    stacks = (*tensors.pop(f"{prefix}.gate_up_proj").mT.chunk(2, 1), tensors.pop(f"{prefix}.down_proj").mT)
    for name, stack in zip(("gate_proj", "up_proj", "down_proj"), stacks, strict=True):
        tensors |= {f"{prefix}.{e}.{name}.weight": matrix.contiguous() for e, matrix in enumerate(stack)}
    floats = as_fp8_checkpoint(source, tmp_path, "fp8_tensor", {}, [".experts."], tensors)
    model = pretrained(tmp_path)
    check_stacked(model.get_submodule(prefix), floats, prefix)
    assert relative_error(model(IDS).logits, source(IDS).logits) < 0.05


def test_codes_without_scales_are_refused_even_if_transformers_rearranges_them(tmp_path):
    text = TINY | {"hidden_size": 32, "moe_intermediate_size": 48, "num_experts": 4}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    kind = transformers.Qwen3VLMoeForConditionalGeneration
    source = kind(kind.config_class(text_config=text, vision_config=vision))
    tensors = {name: x.to(torch.float8_e4m3fn) if "experts" in name else x for name, x in source.state_dict().items()}
    as_fp8_checkpoint(source, tmp_path, "fp8_tensor", {}, ["q_proj"], tensors)
    with pytest.raises(ValueError, match=r"down_proj' is torch\.float8_e4m3fn .* nothing to say how it is scaled"):
        kind.from_pretrained(tmp_path, quantization_config=NarrowgemmConfig())


def test_a_quantized_router_comes_as_its_floats(tmp_path):
    config = transformers.MixtralConfig(**TINY, hidden_size=32, intermediate_size=48, num_local_experts=4)
    floats = as_fp8_checkpoint(AutoModelForCausalLM.from_config(config), tmp_path, "fp8_tensor", {}, ["gate", "q_proj"])
    for model in (loaded(tmp_path), pretrained(tmp_path)):
        assert torch.equal(model.model.layers[0].mlp.gate.weight, floats["model.layers.0.block_sparse_moe.gate.weight"])


def test_a_fused_layer_is_split_as_transformers_splits_it(tmp_path):
    config = transformers.NomicBertConfig(**TINY, hidden_size=32, intermediate_size=32, head_dim=16)
    source = transformers.NomicBertModel(config).eval()
    floats = as_fp8_checkpoint(source, tmp_path, "fp8_block128", {"weight_block_size": [128, 128]}, ["Wqkv.weight"])
    model = transformers.AutoModel.from_pretrained(tmp_path, quantization_config=NarrowgemmConfig())
    attention, (fused,) = model.layers[0].self_attn, (x for name, x in floats.items() if "Wqkv.weight" in name)
    parts = [ng.dequantize(layer.weight) for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
    assert torch.equal(torch.cat(parts), fused)


@pytest.mark.parametrize(
    ("path", "kind"),
    [("converted", "converted"), ("state_dict.safetensors", "converted"), ("save_pretrained", "saved")],
)
def test_each_kind_of_version_1_file_opens_whole(tmp_path, path, kind):
    expected, ids = load_file(VERSION_1 / "expected.safetensors"), torch.arange(3, 11)[None]
    model = ng.load_model(empty_model(VERSION_1 / "converted"), VERSION_1 / path)
    weights = {name.removeprefix("weight:"): x for name, x in expected.items() if name.startswith("weight:")}
    for name in (name for name in weights if "experts" not in name):
        assert torch.equal(ng.dequantize(model.get_submodule(name).weight, torch.bfloat16), weights[name])
    logits, experts = model(ids).logits, model.get_submodule(EXPERTS)
    if kind == "saved":
        assert torch.equal(logits, expected["saved:logits"])
        assert torch.equal(AutoModelForCausalLM.from_pretrained(VERSION_1 / path)(ids).logits, logits)
    else:
        stored = [[weights[f"{EXPERTS}.{e}.{name}_proj"] for name in ("gate", "up", "down")] for e in range(2)]
        ours = torch.cat(
            [ng.dequantize(stack, torch.bfloat16) for stack in (experts.gate_up_proj, experts.down_proj)], 1
        )
        assert torch.equal(ours, torch.stack([torch.cat(matrices) for matrices in stored]))
        assert relative_error(logits, expected["converted:logits"]) < 0.03  # the slots are now summed in float32
    assert model.model.layers[0].self_attn.q_proj.input_scale.tolist() == [torch.tensor(0.03).item()]
    assert model.generation_config.eos_token_id == ([2, 14] if path != "state_dict.safetensors" else None)
    model.save_pretrained(tmp_path)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, logits)


def test_version_1_experts_with_several_schemes_load_as_floats(tmp_path):
    tensors, name = ng.load(VERSION_1 / "converted"), f"{EXPERTS}.1.down_proj"
    tensors[f"{name}.weight"] = ng.dequantize(tensors[f"{name}.weight"])
    del tensors[f"{name}.narrowgemm_scheme"]
    ng.save(tensors, tmp_path / "mixed.safetensors")
    with pytest.warns(UserWarning, match="loaded as floats"):
        model = ng.load_model(empty_model(VERSION_1 / "converted"), tmp_path / "mixed.safetensors")
    stacked = loaded(VERSION_1 / "converted").get_submodule(EXPERTS)
    assert torch.equal(model.get_submodule(EXPERTS).gate_up_proj, ng.dequantize(stacked.gate_up_proj, torch.bfloat16))


def test_a_version_1_state_dict_loads_into_a_quantized_model():
    state, folder = load_file(VERSION_1 / "save_pretrained/model.safetensors"), VERSION_1 / "save_pretrained"
    attention, prefix = loaded(folder).model.layers[0].self_attn, "model.layers.0.self_attn."
    before = ng.dequantize(attention.v_proj.weight)
    attention.v_proj.weight.zero_()
    attention.load_state_dict({name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)})
    assert torch.equal(ng.dequantize(attention.v_proj.weight), before)
