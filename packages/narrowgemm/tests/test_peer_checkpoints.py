"""Other projects' checkpoints give their own values exactly, or are refused by layer and cause."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import narrowgemm as ng
from narrowgemm._checkpoints.checkpoint import read_checkpoint

FIXTURES = Path(__file__).parent / "checkpoints"
DOWN, KEY = "model.layers.0.mlp.down_proj", "model.layers.0.self_attn.k_proj"
GROUP = "config_groups/group_0"

# The formats of each fixture's down projection.
FORMATS = {
    "quark_fp8": ("fp8_tensor", "fp8_tensor"),
    "quark_int4_wo_128": (None, "int4_group128"),
    "quark_mxfp4": ("mxfp4", "mxfp4"),
    "ct_fp8_dynamic": ("fp8_row", "fp8_row"),
    "ct_mxfp4": ("mxfp4", "mxfp4"),
    "ct_w4a16": (None, "int4_group128"),
    "ct_w8a8": ("int8_row", "int8_row"),
    "ct_mixed": ("fp8_group128", "fp8_block128"),
}


def parts_of(name):
    config = json.loads((FIXTURES / name / "config.json").read_text())["quantization_config"]
    return load_file(FIXTURES / name / "model.safetensors"), config


def write(folder, tensors, config, shards=1):
    """Shards take tensors in turn, so that a weight and its scale lie apart."""
    tensors = {name: tensor.contiguous() for name, tensor in sorted(tensors.items()) if tensor is not None}
    places = {name: f"part-{number % shards}.safetensors" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def edited(config, changes):
    for path, value in changes.items():
        *parents, key = path.split("/")
        record = config
        for parent in parents:
            record = record[parent]
        record[key] = value
    return config


def check_values(loaded, fixture, layers=None):
    with np.load(FIXTURES / fixture / "expected.npz") as expected:
        for layer in layers or expected:
            values = torch.from_numpy(expected[layer]).view(torch.bfloat16)
            assert torch.equal(ng.dequantize(loaded[f"{layer}.weight"], torch.bfloat16), values)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_gives_the_peers_own_values(name, shards, tmp_path):
    checkpoint = read_checkpoint(FIXTURES / name if shards == 1 else write(tmp_path, *parts_of(name), shards))
    check_values(checkpoint.tensors, name)
    assert (checkpoint.schemes[DOWN].activations, checkpoint.tensors[f"{DOWN}.weight"].format) == FORMATS[name]
    assert len(checkpoint.schemes) == 7
    assert {key.rpartition(".")[2] for key in checkpoint.tensors} <= {"weight", "bias", "input_scale"}
    assert torch.equal(checkpoint.tensors["lm_head.weight"], parts_of(name)[0]["lm_head.weight"])


def test_a_static_input_scale_is_kept():
    loaded, stored = ng.load(FIXTURES / "quark_fp8" / "model.safetensors"), parts_of("quark_fp8")[0]
    assert loaded[f"{DOWN}.input_scale"].tolist() == [stored[f"{DOWN}.input_scale"].item()]


def mixture(base, other):
    """`base`'s tensors with `other`'s down projection, and both configs."""
    (tensors, config), (others, other_config) = parts_of(base), parts_of(other)
    kept = {name: tensor for name, tensor in tensors.items() if DOWN not in name}
    return kept | {name: tensor for name, tensor in others.items() if DOWN in name}, config, other_config


def test_quarks_per_layer_overrides(tmp_path):
    tensors, config, other = mixture("quark_mxfp4", "quark_fp8")
    config["layer_quant_config"] = {"*down_proj": other["global_quant_config"]}
    loaded = ng.load(write(tmp_path, tensors, config))
    check_values(loaded, "quark_fp8", [DOWN])
    check_values(loaded, "quark_mxfp4", [KEY])


def test_an_expression_beats_a_class_in_compressed_tensors(tmp_path):
    tensors, config, other = mixture("ct_w8a8", "ct_w4a16")
    config["config_groups"]["group_1"] = other["config_groups"]["group_0"] | {"targets": ["re:.*down_proj$"]}
    loaded = ng.load(write(tmp_path, tensors, config))
    check_values(loaded, "ct_w4a16", [DOWN])
    check_values(loaded, "ct_w8a8", [KEY])


def test_zero_points_are_refused_unless_all_are_zero(tmp_path):
    with pytest.raises(ValueError, match=rf"layer '{DOWN}': it has nonzero zero points \(weight_zero_point\)"):
        ng.load(FIXTURES / "ct_w4a16_asym")
    (tensors, _), (asymmetric, config) = parts_of("ct_w4a16"), parts_of("ct_w4a16_asym")
    for name in (name for name in asymmetric if "zero_point" in name):
        tensors[name] = torch.full_like(asymmetric[name], 0x88888888 - 2**32)
    check_values(ng.load(write(tmp_path, tensors, config)), "ct_w4a16")


@pytest.mark.parametrize(
    ("name", "parts", "changes", "cause"),
    [
        ("quark_int4_wo_128", {"weight_zero_point": torch.ones(2, 16).int()}, {}, "nonzero zero points"),
        ("quark_int4_wo_128", {}, {"global_quant_config/weight/dtype": "uint4"}, "uint4"),
        ("quark_int4_wo_128", {}, {"global_quant_config/weight/group_size": 64}, "contradicts"),
        ("quark_mxfp4", {"weight_scale": None}, {}, "weight_scale is missing"),
        ("quark_mxfp4", {"weight": None}, {}, "weight is missing"),
        ("quark_mxfp4", {}, {"global_quant_config/weight/dtype": "fp6_e3m2"}, "fp6_e3m2"),
        ("quark_mxfp4", {}, {"global_quant_config/weight/dtype": "fp8_e4m3"}, "weight is U8"),
        ("quark_mxfp4", {}, {"global_quant_config/weight": [{}, {}]}, "2 stages"),
        ("quark_mxfp4", {}, {"exclude": ["*down*"]}, "'exclude'"),
        ("quark_mxfp4", {"input_rotation": torch.eye(32)}, {}, "input_rotation"),
        ("quark_fp8", {"input_scale": None}, {}, "input_scale is missing"),
        ("quark_fp8", {"input_scale": torch.ones(256)}, {}, "one number"),
        ("quark_fp8", {}, {"global_quant_config/input_tensors/is_dynamic": True}, "input_scale, which"),
        ("quark_fp8", {}, {"global_quant_config/input_tensors/is_dynamic": "false"}, "true or false"),
        ("quark_fp8", {}, {"global_quant_config/output_tensors": {"dtype": "int8"}}, "outputs are quantized"),
        ("ct_w8a8", {"input_zero_point": torch.ones(1).char()}, {}, "input_zero_point"),
        ("ct_w8a8", {}, {f"{GROUP}/input_activations/symmetric": False}, "zero points"),
        ("ct_w8a8", {}, {f"{GROUP}/weights/type": "float"}, "weight is I8"),
        ("ct_w8a8", {}, {f"{GROUP}/weights/num_bits": 4}, "outside -8 to 7"),
        ("ct_w8a8", {}, {f"{GROUP}/targets": ["re:.*attn"]}, "'targets'"),
        ("ct_w8a8", {}, {f"{GROUP}/weights": None}, "lacks 'weights'"),
        ("ct_fp8_dynamic", {"weight": torch.ones(128, 256)}, {}, "weight is F32"),
        ("ct_fp8_dynamic", {}, {f"{GROUP}/weights/strategy": "tensor"}, "contradicts"),
        ("ct_w4a16", {"weight_scale": None}, {}, "weight_scale is missing"),
        ("ct_w4a16", {"weight_g_idx": torch.arange(256) % 2}, {}, "weight_g_idx"),
        ("ct_w4a16", {}, {f"{GROUP}/weights/num_bits": 8}, "contradicts"),
        ("ct_w4a16", {}, {f"{GROUP}/weights/num_bits": 3}, "3-bit"),
        ("ct_w4a16", {}, {f"{GROUP}/weights/symmetric": False}, "weight_zero_point is missing"),
        ("ct_mxfp4", {}, {f"{GROUP}/weights/strategy": "tensor_group"}, "NVFP4"),
    ],
)
def test_a_layer_that_cannot_be_read_is_named_with_its_cause(tmp_path, name, parts, changes, cause):
    tensors, config = parts_of(name)
    tensors |= {f"{DOWN}.{part}": tensor for part, tensor in parts.items()}
    with pytest.raises(ValueError, match=f"layer '{DOWN}': .*{cause}"):
        ng.load(write(tmp_path, tensors, edited(config, changes)))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("ct_w4a16", {"quant_method": "awq"}, "quantized by 'awq'"),
        ("ct_w8a8", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("ct_w8a8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        ("quark_fp8", {"export/weight_format": "fake_quantized"}, "fake_quantized"),
        ("quark_mxfp4", {"algo_config": [{"name": "rotation", "r4": True}]}, "rotates"),
    ],
)
def test_a_method_that_cannot_be_read_is_named(tmp_path, name, changes, cause):
    tensors, config = parts_of(name)
    with pytest.raises(ValueError, match=cause):
        ng.load(write(tmp_path, tensors, edited(config, changes)))


def test_a_config_and_its_tensors_need_each_other(tmp_path):
    tensors, config = parts_of("ct_w8a8")
    with pytest.raises(ValueError, match=r"no config\.json with a quantization_config"):
        ng.load(write(tmp_path, tensors, None))
    with pytest.raises(ValueError, match="no tensor is a quantized weight"):
        ng.load(write(tmp_path, {"lm_head.weight": tensors["lm_head.weight"]}, config))


@pytest.mark.parametrize(
    ("extra", "activations"), [({}, "fp8_group128"), ({"scale_fmt": "ue8m0"}, "e4m3fn:e8m0:1x128")]
)
def test_deepseeks_inverse_scale_multiplies_and_edge_blocks_are_partial(tmp_path, extra, activations):
    weight, scale = torch.randn(130, 300).to(torch.float8_e4m3fn), torch.rand(2, 3)
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    tensors = {"mlp.weight": weight, "mlp.weight_scale_inv": scale, "gate.weight": torch.ones(4, 300)}
    checkpoint = read_checkpoint(write(tmp_path, tensors, config | extra, shards=2))
    expected = weight.float() * torch.kron(scale, torch.ones(128, 128))[:130, :300]
    assert torch.equal(ng.dequantize(checkpoint.tensors["mlp.weight"]), expected)
    assert checkpoint.schemes == {"mlp": ng.nn.Scheme(activations, "fp8_block128")}
    with pytest.raises(ValueError, match="layer 'mlp': its weight_scale_inv is missing"):
        ng.load(write(tmp_path, tensors | {"mlp.weight_scale_inv": None}, config))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"up_blocks": (2, 8, 3, 16)}, "'up_scales' is missing"),
        ({"up.blocks": (2, 8, 3, 16), "up.scales": (2, 3, 8)}, r"\[E, N, K/32, 16\]"),
    ],
)
def test_damaged_gpt_oss_experts_are_named(tmp_path, tensors, cause):
    tensors = {name: torch.zeros(shape, dtype=torch.uint8) for name, shape in tensors.items()}
    with pytest.raises(ValueError, match=f"layer 'up': .*{cause}"):
        ng.load(write(tmp_path, tensors, {"quant_method": "mxfp4"}))
