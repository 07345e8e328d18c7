"""`from_pretrained`, `save_pretrained` and `narrowgemm convert`, with transformers and diffusers."""

import copy
import json
import os
import subprocess
import sys
import weakref

import diffusers
import pytest
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import narrowgemm as ng
from narrowgemm._checkpoints import convert, layers
from narrowgemm._cli import main
from narrowgemm.integrations.diffusers import NarrowgemmConfig as DiffusersConfig
from narrowgemm.integrations.transformers import NarrowgemmConfig

IDS = torch.arange(3, 11)[None]
SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 32}
SIZES |= {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.1}
PAIR = ["fp8_row", "mxfp4"]
PLAN = {"lm_head": None, "*": PAIR}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
EVERY_PART = {
    "*.q_proj": {"activations": "fp8_tensor", "weights": "fp8_row", "input_scale": 0.03},
    "*.k_proj": [None, "int4:float32:1x32:zero_point"],
    "*.v_proj": {"activations": "nvfp4", "weights": "nvfp4", "input_scale": 0.002},
    "*.o_proj": {"activations": "mxfp4", "weights": "mxfp4", "hadamard": 32},
    "*": PAIR,
}

# Each model's class, its config's options and its plan.
MODELS = {
    "every part": ("LlamaForCausalLM", SIZES | {"tie_word_embeddings": True, "attention_bias": True}, EVERY_PART),
    "tied": ("LlamaForCausalLM", SIZES | {"tie_word_embeddings": True}, PLAN),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 32}, PLAN),
    "mixtral": ("MixtralForCausalLM", SIZES | {"num_local_experts": 3}, PLAN),
    "float experts": ("MixtralForCausalLM", SIZES | {"num_local_experts": 3}, {"*.self_attn.*": PAIR}),
    "gpt-oss": ("GptOssForCausalLM", SIZES | {"num_local_experts": 4, "head_dim": 16}, PLAN),
    "vision": (
        "Qwen2_5_VLForConditionalGeneration",
        {
            "text_config": SIZES | {"rope_parameters": ROPE, "bos_token_id": 1, "eos_token_id": 2},
            "vision_config": VISION,
        },
        PLAN,
    ),
    "bert": ("BertForMaskedLM", SIZES, {"*": PAIR}),
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def float_folder(tmp_path, name="tied", **saving):
    kind = getattr(transformers, MODELS[name][0])
    torch.manual_seed(0)
    model = kind._from_config(kind.config_class(**copy.deepcopy(MODELS[name][1])), dtype=torch.bfloat16)
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.normal_(std=0.1)
    if model.can_generate():
        model.generation_config.eos_token_id = [2, 14]
    model.save_pretrained(tmp_path / "float", **saving)
    return tmp_path / "float"


def run_convert(source, destination, plan, *options):
    (path := source.parent / "plan.json").write_text(json.dumps(plan))
    return main(["convert", str(source), str(destination), f"--plan={path}", "--device=cpu", *options])


def loaded(kind, folder, path=None):
    with init_empty_weights():
        model = kind._from_config(kind.config_class.from_pretrained(folder))
    return ng.load_model(model, path or folder).eval()


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", MODELS)
def test_every_way_of_writing_opens_every_way_with_the_same_bits(tmp_path, monkeypatch, name):
    kind, plan = getattr(transformers, MODELS[name][0]), MODELS[name][2]
    source = float_folder(tmp_path, name, max_shard_size="20KB")
    quantized = ng.quantize_model(kind.from_pretrained(source), plan)
    expected, on_loading = (
        quantized(IDS).logits,
        kind.from_pretrained(source, quantization_config=NarrowgemmConfig(plan)),
    )
    assert torch.equal(on_loading(IDS).logits, expected)
    monkeypatch.setattr(convert, "SHARD_BYTES", 5000)
    assert run_convert(source, tmp_path / "converted", plan) == 0
    quantized.save_pretrained(tmp_path / "quantized", max_shard_size="3KB")
    on_loading.save_pretrained(tmp_path / "on loading")
    loaded(kind, tmp_path / "converted").save_pretrained(tmp_path / "loaded")
    stored = ng.load(tmp_path / "converted")
    for folder in (tmp_path / way for way in ("converted", "quantized", "on loading", "loaded")):
        opened, report = kind.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        for model in (opened, loaded(kind, folder)):
            assert torch.equal(model(IDS).logits, expected)
            assert not model.can_generate() or model.generation_config.eos_token_id == [2, 14]
        groups = config_of(folder)["quantization_config"]["groups"]
        listed = {f"{layer}.narrowgemm_scheme" for group in groups for layer in group["layers"]}
        assert listed == {key for key in stored if key.endswith("narrowgemm_scheme")}
    assert run_convert(source, tmp_path / "one.safetensors", plan) == 0
    assert torch.equal(loaded(kind, source, tmp_path / "one.safetensors")(IDS).logits, expected)


def test_stored_names_are_the_originals_and_routers_stay_floats(tmp_path):
    assert run_convert(float_folder(tmp_path, "mixtral"), tmp_path / "out", {"*.mlp.gate": None} | PLAN) == 0
    stored, block = ng.load(tmp_path / "out"), "model.layers.1.block_sparse_moe"
    assert (stored[f"{block}.experts.gate_up_proj"].shape, stored[f"{block}.gate.weight"].dtype) == (
        (3, 128, 32),
        torch.bfloat16,
    )
    (group,) = config_of(tmp_path / "out")["quantization_config"]["groups"]
    assert (group["scheme"], f"{block}.experts" in group["layers"]) == (
        {"activations": "fp8_row", "weights": "mxfp4"},
        True,
    )


def test_without_our_import_nothing_loads_and_we_import_neither_library(tmp_path):
    for name, plan in (("tied", PLAN), ("mixtral", {"*.experts": PAIR})):
        assert run_convert(float_folder(tmp_path / name, name), tmp_path / name / "out", plan) == 0
    program = """if True:
        import sys, narrowgemm
        assert not {"transformers", "diffusers"} & sys.modules.keys()
        import pytest, transformers
        for folder in sys.argv[1:]:
            pytest.raises(RuntimeError, transformers.AutoModelForCausalLM.from_pretrained, folder).match("mismatch")
    """
    subprocess.run([sys.executable, "-c", program, *map(str, tmp_path.glob("*/out"))], check=True)


def test_a_pipeline_generates_what_the_model_does(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words, source = Tokenizer(models.WordLevel({f"w{i}": i for i in range(32)}, "w0")), float_folder(tmp_path)
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    assert run_convert(source, tmp_path / "out", PLAN) == 0
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    expected = ng.quantize_model(AutoModelForCausalLM.from_pretrained(source), PLAN).generate(IDS[:, :2], **options)
    generate = transformers.pipeline("text-generation", str(tmp_path / "out"), device="cpu")
    assert generate("w3 w4", return_tensors=True, **options)[0]["generated_token_ids"] == expected[0].tolist()


def test_only_one_layers_floats_are_held_while_loading(tmp_path, monkeypatch):
    source, seen, quantize = float_folder(tmp_path, "mixtral"), [], layers.quantize_weight

    def watched(values, scheme):
        assert all(earlier() is None for earlier in seen)
        seen.append(weakref.ref(values))
        return quantize(values, scheme)

    monkeypatch.setattr(layers, "quantize_weight", watched)
    AutoModelForCausalLM.from_pretrained(source, quantization_config=NarrowgemmConfig(PLAN), dtype=torch.float32)
    assert len(seen) == 12


@pytest.mark.parametrize("name", ["every part", "mixtral"])
def test_layers_are_offloaded_to_the_disk_as_they_load(tmp_path, name):
    source, plan = float_folder(tmp_path, name), MODELS[name][2]
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    expected = ng.quantize_model(AutoModelForCausalLM.from_pretrained(source), plan)(IDS).logits
    assert run_convert(source, tmp_path / "out", plan) == 0
    for number, (folder, config) in enumerate(
        [(source, NarrowgemmConfig(plan)), (tmp_path / "out", NarrowgemmConfig())]
    ):
        options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / f"disk{number}"}
        model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **options)
        assert torch.equal(model(IDS).logits, expected)
        assert all(parameter.is_meta for parameter in model.model.layers[1].parameters())
        with pytest.warns(UserWarning, match="offloaded modules"):
            model.save_pretrained(tmp_path / f"saved{number}")
        assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / f"saved{number}")(IDS).logits, expected)


def test_a_device_map_plans_with_the_quantized_sizes(tmp_path):
    source = float_folder(tmp_path, "mixtral")
    assert run_convert(source, tmp_path / "out", PLAN) == 0
    room = {"cpu": (source / "model.safetensors").stat().st_size * 6 // 10}
    for folder, config in ((source, NarrowgemmConfig(PLAN)), (tmp_path / "out", NarrowgemmConfig())):
        model = AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config, device_map="auto", max_memory=dict(room)
        )
        assert not any(parameter.is_meta for parameter in model.parameters())


def test_passing_none_for_the_config_still_opens_our_folder(tmp_path):
    assert run_convert(float_folder(tmp_path, "mixtral"), tmp_path / "out", PLAN) == 0
    usual, erased = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "out", **x) for x in ({}, {"quantization_config": None})
    )
    assert torch.equal(erased(IDS).logits, usual(IDS).logits)
    assert erased.config.quantization_config == usual.config.quantization_config


def test_another_head_takes_the_quantized_body(tmp_path):
    assert run_convert(float_folder(tmp_path), tmp_path / "out", {"*": PAIR}) == 0
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "out").model(IDS).last_hidden_state
    assert torch.equal(transformers.AutoModel.from_pretrained(tmp_path / "out")(IDS).last_hidden_state, expected)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert torch.equal(classifier.model(IDS).last_hidden_state, expected)


def test_convert_keeps_the_tensors_of_another_tasks_head(tmp_path):
    source = transformers.BertForPreTraining(transformers.BertConfig(**SIZES)).eval()
    source.save_pretrained(folder := tmp_path / "float")
    (folder / "config.json").write_text(json.dumps(config_of(folder) | {"architectures": ["BertForMaskedLM"]}))
    assert run_convert(folder, tmp_path / "out", {"*.encoder.*": PAIR}) == 0
    expected = ng.quantize_model(source, {"*.encoder.*": PAIR})(IDS)
    assert torch.equal(loaded(transformers.BertForMaskedLM, tmp_path / "out")(IDS).logits, expected.prediction_logits)
    whole = transformers.BertForPreTraining.from_pretrained(tmp_path / "out")
    assert torch.equal(whole(IDS).seq_relationship_logits, expected.seq_relationship_logits)


def test_t5_keeps_its_float32_layers_in_float16(tmp_path):
    config = transformers.T5Config(vocab_size=32, d_model=32, d_ff=64, d_kv=16, num_layers=1, num_heads=2)
    kind, options = transformers.T5ForConditionalGeneration, {"dtype": torch.float16}
    kind(config).save_pretrained(tmp_path / "float")
    expected = ng.quantize_model(kind.from_pretrained(tmp_path / "float", **options), PLAN)(IDS, decoder_input_ids=IDS)
    model = kind.from_pretrained(tmp_path / "float", quantization_config=NarrowgemmConfig(PLAN), **options)
    model.save_pretrained(tmp_path / "saved")
    for opened in (model, kind.from_pretrained(tmp_path / "saved"), loaded(kind, tmp_path / "saved")):
        assert opened.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
        assert torch.equal(opened(IDS, decoder_input_ids=IDS).logits, expected.logits)


@pytest.mark.parametrize("part", ["model", "model.layers.1"])
def test_a_model_that_was_quantized_through_a_submodule_saves_and_opens(tmp_path, part):
    model = AutoModelForCausalLM.from_pretrained(float_folder(tmp_path, "mixtral"))
    ng.quantize_model(model.get_submodule(part), {"*": PAIR})
    model.save_pretrained(tmp_path / "part")
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "part")(IDS).logits, model(IDS).logits)
    (group,) = config_of(tmp_path / "part")["quantization_config"]["groups"]
    assert "model.layers.1.block_sparse_moe.experts" in group["layers"]
    AutoModelForCausalLM.from_config(model.config).save_pretrained(tmp_path / "sibling")
    assert "quantization_config" not in config_of(tmp_path / "sibling")


def test_a_folder_that_keeps_the_models_own_names_opens(tmp_path):
    model = ng.quantize_model(AutoModelForCausalLM.from_pretrained(float_folder(tmp_path, "mixtral")), PLAN)
    model.save_pretrained(folder := tmp_path / "saved", save_original_format=False)
    for opened in (AutoModelForCausalLM.from_pretrained(folder), loaded(type(model), folder)):
        assert torch.equal(opened(IDS).logits, model(IDS).logits)


def test_a_smoothed_model_saves_and_opens(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(float_folder(tmp_path))
    plan = {"*.1.mlp.*": ng.nn.Scheme("mxfp4", "mxfp4", smoothing=0.5, hadamard=32)}
    ng.quantize_model(model, plan, calibrate=lambda model: model(IDS)).save_pretrained(tmp_path / "smoothed")
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "smoothed")(IDS).logits, model(IDS).logits)
    assert config_of(tmp_path / "smoothed")["quantization_config"]["groups"][0].items() >= {
        ("hadamard", 32),
        ("multiplier", True),
    }


def test_an_adapter_loads_onto_a_quantized_base(tmp_path):
    import peft

    assert run_convert(float_folder(tmp_path), tmp_path / "base", PLAN) == 0
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(tmp_path / "base"), lora, autocast_adapter_dtype=False
    )
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")(IDS).logits, model(IDS).logits)


def test_a_config_that_ties_different_tensors_does_not_merge_them(tmp_path):
    source = float_folder(tmp_path, "mixtral")
    expected = AutoModelForCausalLM.from_pretrained(source)(IDS).logits
    (source / "config.json").write_text(json.dumps(config_of(source) | {"tie_word_embeddings": True}))
    model = loaded(transformers.MixtralForCausalLM, source)
    model.tie_weights()
    assert torch.equal(model(IDS).logits, expected)


@pytest.mark.parametrize(
    ("plan", "folder", "cause"),
    [
        (None, "float", "not quantized; give NarrowgemmConfig a plan"),
        (PLAN, "out", "already quantized"),
        ({"*.nothing": PAIR}, "float", "matches no"),
        ({"*": {"activations": "mxfp4", "weights": "mxfp4", "smoothing": 0.5}}, "float", "use quantize_model"),
    ],
)
def test_a_config_that_does_not_suit_the_checkpoint_is_refused(tmp_path, plan, folder, cause):
    assert run_convert(float_folder(tmp_path), tmp_path / "out", PLAN) == 0
    with pytest.raises(ValueError, match=cause):
        AutoModelForCausalLM.from_pretrained(tmp_path / folder, quantization_config=NarrowgemmConfig(plan))


def test_an_older_float_file_that_hides_the_saved_shards_is_not_loaded(tmp_path):
    source = float_folder(tmp_path)
    ng.quantize_model(AutoModelForCausalLM.from_pretrained(source), PLAN).save_pretrained(source, max_shard_size="5KB")
    with pytest.raises(ValueError, match=r"is not in model\.safetensors"):
        AutoModelForCausalLM.from_pretrained(source)


def test_a_config_keeps_its_plans_order_through_sorted_json():
    config = NarrowgemmConfig({"lm_head": None} | EVERY_PART)
    again = NarrowgemmConfig.from_dict(json.loads(config.to_json_string()))
    assert list(again.plan.items()) == list(config.plan.items())


@pytest.mark.parametrize("part", ["weight_scale", "weight_data", "narrowgemm_scheme", "input_scale", "bias", ""])
def test_a_missing_tensor_raises_and_is_never_made_up(tmp_path, part):
    assert run_convert(float_folder(tmp_path, "every part"), tmp_path / "out", EVERY_PART) == 0
    file, gone = tmp_path / "out/model.safetensors", f"model.layers.1.self_attn.q_proj.{part}"
    save_file({name: x.clone() for name, x in load_file(file).items() if not name.startswith(gone)}, file)
    with pytest.raises(ValueError, match=rf"layers.1.self_attn.q_proj.*{part}"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize(
    ("config", "plan", "cause"),
    [
        ({"num_hidden_layers": 3}, PLAN, "is in LlamaForCausalLM but not in the checkpoint"),
        ({"intermediate_size": 32}, PLAN, "in the checkpoint, [32, 32] in the model"),
        ({"vocab_size": 16}, PLAN, "in the checkpoint, [16, 32] in the model"),
        ({"model_type": "mine"}, PLAN, "--by-name"),
        ({}, {"*": PAIR, "lm_head": None}, "'lm_head' has no effect"),
        ({}, {"*": None}, "quantizes no layer"),
    ],
)
def test_convert_fails_where_the_result_would_not_load(tmp_path, capsys, config, plan, cause):
    source = float_folder(tmp_path)
    (source / "config.json").write_text(json.dumps(config_of(source) | config))
    assert run_convert(source, tmp_path / "out", plan) == 2
    assert cause in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["float", "plan.json"]


def test_convert_by_name_opens_with_load_model_alone(tmp_path):
    source, plan = float_folder(tmp_path, "mixtral"), {"*.gate": None} | PLAN
    assert run_convert(source, tmp_path / "out", plan, "--by-name") == 0
    expected = ng.quantize_model(AutoModelForCausalLM.from_pretrained(source), PLAN)(IDS).logits
    assert torch.equal(loaded(transformers.MixtralForCausalLM, tmp_path / "out")(IDS).logits, expected)
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "out")


def test_a_conv1d_that_was_converted_by_name_is_refused(tmp_path):
    """Its stored matrix is [K, N], so its scales run the wrong way, which a square one's shape does not show."""
    assert run_convert(float_folder(tmp_path, "gpt2"), tmp_path / "out", {"*.attn.c_proj": PAIR}, "--by-name") == 0
    with pytest.raises(ValueError, match="without its model"):
        loaded(transformers.GPT2LMHeadModel, tmp_path / "out")


Wan = diffusers.WanTransformer3DModel
WAN = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "out_channels": 4, "text_dim": 32}
WAN |= {"freq_dim": 32, "ffn_dim": 64, "num_layers": 1, "rope_max_seq_len": 32}


def sample(model):
    random = torch.Generator().manual_seed(0)
    latents, text = (torch.randn(shape, generator=random).to(model.dtype) for shape in ((1, 4, 1, 4, 4), (1, 3, 32)))
    return model(latents.bfloat16(), torch.tensor([5]), text.bfloat16()).sample


def test_diffusers_writes_and_opens_every_way_with_the_same_bits(tmp_path):
    plan, options = (
        {"*.to_k": EVERY_PART["*.q_proj"], "*.to_v": EVERY_PART["*.v_proj"], "*": PAIR},
        {"torch_dtype": torch.bfloat16},
    )
    Wan(**WAN).bfloat16().save_pretrained(source := tmp_path / "float", max_shard_size="20KB")
    quantized = ng.quantize_model(Wan.from_pretrained(source, **options), plan)
    expected, on_loading = (
        sample(quantized),
        Wan.from_pretrained(source, quantization_config=DiffusersConfig(plan), **options),
    )
    assert torch.equal(sample(on_loading), expected)
    assert run_convert(source, tmp_path / "converted", plan) == 0
    quantized.save_pretrained(tmp_path / "quantized", max_shard_size="5KB")
    on_loading.save_pretrained(tmp_path / "on loading")
    for folder in (tmp_path / way for way in ("converted", "quantized", "on loading")):
        opened, report = Wan.from_pretrained(folder, output_loading_info=True, device_map="cpu", **options)
        assert not any(report.values())
        assert torch.equal(sample(opened), expected)
        assert torch.equal(sample(ng.load_model(Wan.from_pretrained(source, **options), folder)), expected)


def test_diffusers_opens_a_peers_checkpoint_and_quantizes_in_a_pipeline(tmp_path):
    pipeline = diffusers.WanPipeline(None, None, None, diffusers.UniPCMultistepScheduler(), Wan(**WAN))
    pipeline.save_pretrained(tmp_path)
    config = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": DiffusersConfig({"blocks.*": PAIR})})
    absent = dict.fromkeys(["tokenizer", "text_encoder", "vae"])
    pipeline = diffusers.WanPipeline.from_pretrained(tmp_path, quantization_config=config, **absent)
    ng.quantize_model(pipeline.transformer.condition_embedder.text_embedder, {"*": PAIR})
    pipeline.save_pretrained(tmp_path / "saved")
    again = diffusers.WanPipeline.from_pretrained(tmp_path / "saved", **absent).transformer
    assert isinstance(again.blocks[0].attn1.to_q, ng.nn.Linear)
    assert isinstance(again.condition_embedder.text_embedder.linear_1, ng.nn.Linear)

    folder, name = tmp_path / "transformer", "blocks.0.attn1.to_q.weight"
    tensors = {key: x.clone() for key, x in load_file(folder / "diffusion_pytorch_model.safetensors").items()}
    q = ng.quantize(tensors[name], "fp8_tensor")
    save_file(tensors | {name: q.data, f"{name}_scale": q.scale}, folder / "diffusion_pytorch_model.safetensors")
    quark = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}}}
    (folder / "config.json").write_text(json.dumps(config_of(folder) | {"quantization_config": quark}))
    assert torch.equal(ng.dequantize(Wan.from_pretrained(folder).get_parameter(name)), ng.dequantize(q))
