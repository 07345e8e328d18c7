"""Models that narrowgemm stored, in a real engine."""

import pytest
import torch
import transformers

import narrowgemm as ng
from harness.vllm_engine import run
from harness.vllm_models import (
    ATTENTION,
    EIGHT_BITS,
    EXPERTS,
    FLOATS,
    MLP,
    check,
    converted,
    distance,
    expected_of,
    float_model,
    observe,
    our_model,
    reloading,
    saved,
    stored_llama,
)


def test_what_save_pretrained_wrote_and_its_reload(tmp_path):
    (first, folder), (second, other) = (stored_llama(tmp_path / str(seed), seed) for seed in (0, 1))
    for seen, model in zip(run(reloading(other), folder), (first, second), strict=True):
        check(seen, model, ATTENTION | MLP, EIGHT_BITS)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_that_convert_wrote_after_a_start_on_dummies(kind, tmp_path):
    folder = converted(kind, {"*.experts": ["fp8_group128", "fp8_block128"], "*_proj": [None, "int8_row"]}, tmp_path)

    def job(engine):
        engine.llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        engine.llm.collective_rpc("reload_weights")
        return observe(engine)

    check(run(job, folder, load_format="dummy"), our_model(folder), ATTENTION | EXPERTS, EIGHT_BITS)


@pytest.mark.parametrize(("pattern", "layers"), [("*.self_attn.*", ATTENTION), ("*.experts", EXPERTS)])
def test_experts_that_are_stored_under_other_names_than_vllms(pattern, layers, tmp_path):
    model = ng.quantize_model(float_model("mixtral").half(), {pattern: (None, "int8_row")})
    check(run(observe, saved(model, tmp_path)), model, layers, FLOATS)


@pytest.mark.parametrize("kind", ["llama4_text", "granitemoe"])
def test_a_stored_model_whose_loader_reorders_rows_or_renames_stacks(kind, tmp_path):
    model = float_model(kind)
    for weight in (model.model.layers[0].self_attn.q_proj.weight, model.model.layers[0].self_attn.k_proj.weight):
        weight.data *= 0.2 + torch.rand(len(weight), 1)  # so that a row with another's scales shows
    ng.quantize_model(model, {"model.layers.*": (None, "int4:float32:1x64:zero_point")})
    seen = run(observe, saved(model, tmp_path))
    assert seen["layers"] >= ATTENTION | EXPERTS
    assert distance(seen["log_probabilities"], expected_of(model)) < FLOATS


def test_a_stored_gpt2(tmp_path):
    config = transformers.GPT2Config(vocab_size=64, n_embd=128, n_layer=1, n_head=2, activation_function="gelu")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    seen = run(observe, saved(ng.quantize_model(model, {"*.h.*": (None, "int8_row")}), tmp_path))
    assert seen["layers"] == {"c_attn", "c_proj", "c_fc"}
    assert distance(seen["log_probabilities"], expected_of(model)) < FLOATS


def test_a_stored_layer_that_the_model_reads_is_dequantized(tmp_path, monkeypatch):
    monkeypatch.setattr("narrowgemm_vllm.vllm_internals._READ_BY_MODELS", (".o_proj", ".gate_up_proj"))
    model, folder = stored_llama(tmp_path)
    check(run(observe, folder), model, {"qkv_proj", "down_proj"}, EIGHT_BITS)
