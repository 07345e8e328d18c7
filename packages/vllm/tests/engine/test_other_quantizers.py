"""Other quantizers' checkpoints in a real engine."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.vllm_engine import EngineError, run
from harness.vllm_exports import EXPORTS, export
from harness.vllm_models import (
    ATTENTION,
    EIGHT_BITS,
    EXPERTS,
    FIXTURES,
    FLOATS,
    FOUR_BITS,
    MLP,
    check,
    distance,
    expected_of,
    float_model,
    observe,
    our_model,
    reloading,
    saved,
)


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("name", "layers", "tolerance"),
    [
        ("awq_gemm", ATTENTION | MLP, FLOATS),
        ("ct_fp8_dynamic", ATTENTION | MLP, EIGHT_BITS),
        ("ct_mxfp4", ATTENTION | MLP, FOUR_BITS),
        ("ct_mxfp4_hadamard", ATTENTION | MLP, FOUR_BITS),
        ("ct_nvfp4", ATTENTION | MLP, FOUR_BITS),
        ("ct_w4a16", ATTENTION | MLP, FLOATS),
        ("ct_w4a16_asym", ATTENTION | MLP, FLOATS),
        ("ct_w8a8", ATTENTION | MLP, EIGHT_BITS),
        ("gpt_oss_mxfp4", EXPERTS, FLOATS),
        ("gptq_sym", ATTENTION | MLP, FLOATS),
        ("modelopt_fp8", ATTENTION | MLP, EIGHT_BITS),
        ("modelopt_nvfp4", ATTENTION | MLP, FOUR_BITS),
        ("quark_fp8", ATTENTION | MLP, EIGHT_BITS),
        ("quark_int4_wo_128", ATTENTION | MLP, FLOATS),
        ("quark_mxfp4", ATTENTION | MLP, FOUR_BITS),
        ("qwen3_moe_ct_fp8_block", ATTENTION | EXPERTS, EIGHT_BITS),
        ("qwen3_moe_ct_w4a16", ATTENTION | EXPERTS, FLOATS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_quantizers_checkpoint(name, layers, tolerance):
    check(run(observe, FIXTURES[name]), our_model(FIXTURES[name]), layers, tolerance)


def test_quarks_rotation_and_its_reload(tmp_path):
    folder = shutil.copytree(FIXTURES["quark_mxfp4"], tmp_path / "rotated")
    sylvester = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)], dtype=torch.int8)
    tensors = load_file(FIXTURES["quark_mxfp4"] / "model.safetensors")
    layers = [name.removesuffix("weight_scale") for name in tensors if name.endswith("weight_scale")]
    tensors |= {f"{layer}input_rotation": sylvester.clone() for layer in layers}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    rotation = [{"name": "rotation", "online_r1_rotation": True}]
    edit_config(folder, lambda config: config["quantization_config"].update(algo_config=rotation))
    for seen in run(reloading(folder), folder):
        check(seen, our_model(folder), ATTENTION | MLP, FOUR_BITS)
        assert "hadamard" in seen["features"]


def test_compressed_tensors_rotation_is_reloaded_and_split_over_two_ranks():
    folder = FIXTURES["ct_mxfp4_hadamard"]
    for seen in run(reloading(folder), folder, ranks=2):
        assert distance(seen["log_probabilities"], expected_of(our_model(folder))) < FOUR_BITS


def test_rotated_experts_are_served_with_their_rotation(tmp_path):
    rotated = json.loads((FIXTURES["ct_mxfp4_hadamard"] / "config.json").read_text())["quantization_config"]
    for use in rotated["transform_config"]["config_groups"]["v"]["apply"]:
        use["targets"] = ["re:.*_proj$"]
    folder = shutil.copytree(FIXTURES["qwen3_moe_ct_fp8_block"], tmp_path / "rotated")
    edit_config(
        folder, lambda config: config["quantization_config"].update(transform_config=rotated["transform_config"])
    )
    check(run(observe, folder), our_model(folder), ATTENTION | EXPERTS, EIGHT_BITS)
    with pytest.raises(EngineError, match=r"vLLM would not rotate .*experts, .* the plan leaves it out"):
        run(observe, folder, plan={"*.experts": None})


def test_modelopts_config_in_a_file_of_its_own(tmp_path):
    folder = edit_config(
        shutil.copytree(FIXTURES["modelopt_fp8"], tmp_path / "old"), lambda c: c.pop("quantization_config")
    )
    described = {
        "producer": {"name": "modelopt"},
        "quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]},
    }
    (folder / "hf_quant_config.json").write_text(json.dumps(described))
    check(run(observe, folder), our_model(folder), ATTENTION | MLP, EIGHT_BITS)


@pytest.mark.parametrize("kind", EXPORTS)
def test_experts_of_another_quantizer_and_their_reload(kind, tmp_path):
    first, second = (
        export(saved(float_model("qwen3_moe", seed).half(), tmp_path / str(seed)), kind) for seed in (0, 1)
    )
    for seen, folder in zip(run(reloading(second), first), (first, second), strict=True):
        check(seen, our_model(folder), ATTENTION | EXPERTS, FOUR_BITS if "fp4" in kind else EIGHT_BITS)


def test_a_plan_gives_a_checkpoint_other_activations():
    seen = run(observe, FIXTURES["gpt_oss_mxfp4"], plan={"*.experts": ["fp8_row", "mxfp4"]})
    check(seen, our_model(FIXTURES["gpt_oss_mxfp4"]), EXPERTS, EIGHT_BITS)
    assert "experts (1): narrowgemm, fp8_row x mxfp4" in seen["log"][0]


@pytest.mark.parametrize("name", ["qwen3_moe_ct_w4a16", "quark_fp8"])
def test_another_quantizers_checkpoint_is_reloaded(name, tmp_path):
    other = shutil.copytree(FIXTURES[name], tmp_path / name)
    tensors = load_file(other / "model.safetensors")
    halved = {key: value / 2 for key, value in tensors.items() if key.endswith("weight_scale")}
    save_file(tensors | halved, other / "model.safetensors", {"format": "pt"})
    before, after = run(reloading(other), FIXTURES[name])
    check(after, our_model(other), before["layers"], EIGHT_BITS)
    assert all(torch.equal(weight / 2, after["weights"][key]) for key, weight in before["weights"].items())
