"""Other projects' checkpoints give their own values exactly, or are refused by layer and cause."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import narrowgemm as ng
from narrowgemm._checkpoints.checkpoint import open_checkpoint
from narrowgemm._checkpoints.shards import Shards

FIXTURES = Path(__file__).parent / "checkpoints"
DOWN, KEY = "model.layers.0.mlp.down_proj", "model.layers.0.self_attn.k_proj"
GROUP, ROTATION = "config_groups/group_0", "transform_config/config_groups/v"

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
    "ct_w4a16_asym": (None, "int4:float32:1x128:zero_point"),
    "ct_nvfp4": ("nvfp4", "nvfp4"),
    "ct_mxfp4_hadamard": ("mxfp4", "mxfp4"),
    "gptq_sym": (None, "int4_group128"),
    "awq_gemm": (None, "int4:float32:1x128:zero_point"),
    "modelopt_fp8": ("fp8_tensor", "fp8_tensor"),
    "modelopt_nvfp4": ("nvfp4", "nvfp4"),
}


def parts_of(name):
    config = json.loads((FIXTURES / name / "config.json").read_text())["quantization_config"]
    return load_file(FIXTURES / name / "model.safetensors"), config


def scheme_of(folder, layer):
    return open_checkpoint(Shards.at(folder)).weights[f"{layer}.weight"].read().scheme


def values_of(q, dtype=torch.float32):
    """Without undoing a rotation."""
    return ng.dequantize(replace(q, hadamard=None), dtype)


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
        for layer in layers or [name for name in expected if name.startswith("model.")]:
            values = torch.from_numpy(expected[layer])
            values = values.view(torch.bfloat16) if values.dtype == torch.int16 else values
            assert torch.equal(values_of(loaded[f"{layer}.weight"], values.dtype), values)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_gives_the_peers_own_values(name, shards, tmp_path):
    folder = FIXTURES / name if shards == 1 else write(tmp_path, *parts_of(name), shards)
    loaded, stored = ng.load(folder), parts_of(name)[0]
    check_values(loaded, name)
    assert (scheme_of(folder, DOWN).activations, loaded[f"{DOWN}.weight"].format) == FORMATS[name]
    assert loaded[f"{DOWN}.weight"].hadamard == (32 if "hadamard" in name else None)
    assert sum(isinstance(value, ng.QTensor) for value in loaded.values()) == (7 if "lm_head.weight" in stored else 1)
    assert {key.rpartition(".")[2] for key in loaded} <= {"weight", "bias", "input_scale"}
    assert all(torch.equal(loaded[key], stored[key]) for key in stored if "_proj" not in key)


@pytest.mark.parametrize("name", ["gpt_oss_mxfp4", "qwen3_moe_ct_fp8_block", "qwen3_moe_ct_w4a16"])
def test_experts_give_the_peers_own_values(name):
    check_values(ng.load(FIXTURES / name), name)


def test_nvfp4_activations_get_their_global_scale_as_a_multiplier():
    for name, part, power in (("ct_nvfp4", "input_global_scale", -1), ("modelopt_nvfp4", "input_scale", 1)):
        assert ng.load(FIXTURES / name)[f"{DOWN}.input_scale"] == parts_of(name)[0][f"{DOWN}.{part}"] ** power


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


def test_zero_points_that_are_all_zero_give_a_symmetric_format(tmp_path):
    (tensors, _), (asymmetric, config) = parts_of("ct_w4a16"), parts_of("ct_w4a16_asym")
    for name in (name for name in asymmetric if "zero_point" in name):
        tensors[name] = torch.full_like(asymmetric[name], 0x88888888 - 2**32)
    loaded = ng.load(write(tmp_path, tensors, config))
    check_values(loaded, "ct_w4a16")
    assert loaded[f"{DOWN}.weight"].format == "int4_group128"


def words_of(codes, bits):
    """Unsigned codes, packed along the last axis from the lowest bits up."""
    runs = codes.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return runs.sum(-1).to(torch.int32)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("bits", "size"), [(4, 32), (4, -1), (8, 64)])
def test_gptq_with_zero_points(tmp_path, bits, size, version):
    groups = torch.arange(128) // (128 if size == -1 else size)
    codes, zeros = torch.randint(2**bits, (16, 128)), torch.randint(2**bits, (int(groups[-1]) + 1, 16))
    zeros[0, :3], scales = 0, torch.rand(zeros.shape).half()
    less_one = words_of(torch.ones_like(zeros), bits) * (version == "gptq")
    parts = {"qweight": words_of(codes, bits).T, "qzeros": words_of(zeros, bits) - less_one, "scales": scales}
    tensors = {f"0.{part}": x for part, x in (parts | {"g_idx": groups.int(), "bias": torch.zeros(16)}).items()}
    config = {"quant_method": "gptq", "bits": 2, "sym": False, "desc_act": True, "checkpoint_format": version}
    write(tmp_path, tensors, config | {"dynamic": {"+:0$": {"bits": bits, "group_size": size}}})
    layer = ng.load_model(torch.nn.Sequential(torch.nn.Linear(128, 16, bias=False)), tmp_path)[0]
    assert torch.equal(ng.dequantize(layer.weight), (codes - zeros[groups].T) * scales[groups].T.float())


@pytest.mark.parametrize("name", ["gptq_sym", "modelopt_nvfp4"])
def test_a_config_in_a_file_of_its_own(tmp_path, name):
    write(tmp_path, parts_of(name)[0], None)
    if name == "gptq_sym":
        (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 128, "desc_act": false}')
    else:
        (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    check_values(ng.load(tmp_path), name)


def test_modelopts_mixed_precision(tmp_path):
    (fp8, config), nvfp4 = parts_of("modelopt_fp8"), parts_of("modelopt_nvfp4")[0]
    listed = {"model.layers.0.mlp": {"quant_algo": "FP8"}, "other": {"quant_algo": "W4A16_NVFP4"}}
    tensors = fp8 | {name.replace(DOWN, "other"): x for name, x in nvfp4.items()}
    loaded = ng.load(write(tmp_path, tensors, config | {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}))
    check_values(loaded, "modelopt_fp8")
    check_values({f"{DOWN}.weight": loaded["other.weight"]}, "modelopt_nvfp4")
    assert scheme_of(tmp_path, "other").activations is None


def sylvester(size):
    return torch.tensor([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)], dtype=torch.int8)


def test_quarks_rotation_meets_the_activations(tmp_path):
    tensors, config = parts_of("quark_mxfp4")
    tensors = {name.replace(DOWN, "0"): x for name, x in tensors.items() if DOWN in name}
    config["algo_config"] = {"name": "rotation", "online_r1_rotation": True}
    config["global_quant_config"]["input_tensors"] = None
    write(tmp_path, tensors | {"0.input_rotation": sylvester(64)}, config)
    model, x = ng.load_model(torch.nn.Sequential(torch.nn.Linear(256, 128, bias=False)), tmp_path), torch.randn(5, 256)
    stored = values_of(ng.load(FIXTURES / "quark_mxfp4")[f"{DOWN}.weight"])
    torch.testing.assert_close(model(x), (x.view(5, 4, 64) @ (sylvester(64) / 8)).view(5, 256) @ stored.T)


FP8 = torch.ones(256, 256).to(torch.float8_e4m3fn)
QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
HALF, QUARTER = torch.tensor(0.5).bfloat16(), torch.tensor(0.25).bfloat16()
VARIANTS = {
    "MiniMax-M3": (
        {"weight_scale_inv": torch.full((256, 8), 126, dtype=torch.uint8)},
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        "mxfp8",
    ),
    "Ministral 3": (
        {"weight_scale_inv": HALF, "activation_scale": QUARTER},
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        "fp8_tensor",
    ),
    "DeepSeek-V3.1": (
        {"weight_scale_inv": torch.full((2, 2), 0.5)},
        {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
        "e4m3fn:e8m0:1x128",
    ),
    "Quark, excluded from a block fp8 source": (
        {"weight_scale": torch.full((2, 2), 0.5)},
        {"quant_method": "quark", "exclude": ["0"]},
        "fp8_group128",
    ),
    "Quark, named after its quantizers": (
        {"weight_quantizer.scale": HALF, "input_quantizer.scale": QUARTER},
        {"quant_method": "quark", "global_quant_config": {"weight": QUARK_FP8, "input_tensors": QUARK_FP8}},
        "fp8_tensor",
    ),
}


def variant_layer(folder, name):
    parts, config, _ = VARIANTS[name]
    write(folder, {f"0.{part}": x.clone() for part, x in (parts | {"weight": FP8}).items()}, config)
    return ng.load_model(torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False)), folder)[0]


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_from_a_published_model(tmp_path, name):
    layer, static = variant_layer(tmp_path, name), VARIANTS[name][2] == "fp8_tensor"
    y = layer(torch.tensor([[1.0], [896.0]]).expand(2, 256))
    assert layer.activations == VARIANTS[name][2]
    torch.testing.assert_close(y, torch.tensor([[128.0], [128.0 * (112 if static else 896)]]).expand(2, 256))


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", [*FORMATS, *VARIANTS])
def test_no_layer_falls_to_the_general_kernel_on_hopper(tmp_path, name, dtype):
    if name in VARIANTS:
        variant_layer(tmp_path, name)
    stored = open_checkpoint(Shards.at(tmp_path if name in VARIANTS else FIXTURES / name)).weights
    kernels = set()
    for q, scheme, _ in (weight.read() for weight in stored.values()):
        for m in (1, 300):
            x = torch.ones(m, q.shape[1], dtype=dtype)
            a = ng.quantize(x, scheme.activations, hadamard=q.hadamard) if scheme.activations else x
            with ng.use("sm90"):
                w = ng.prepare(q.map(torch.clone), activations=scheme.activations or dtype)
                kernels.add(ng.explain(a, w, out_dtype=dtype).kernel.rpartition(".")[0])
    assert kernels == {"gluon.sm90"}


@pytest.mark.parametrize(
    ("name", "parts", "changes", "cause"),
    [
        ("quark_int4_wo_128", {"weight_zero_point": torch.ones(2, 16).int()}, {}, "nonzero zero points"),
        ("quark_int4_wo_128", {}, {"global_quant_config/weight/dtype": "uint4"}, "uint4"),
        ("quark_int4_wo_128", {}, {"global_quant_config/weight/group_size": 64}, "contradicts"),
        ("quark_mxfp4", {"weight_scale": None}, {}, "weight_scale is missing"),
        ("quark_mxfp4", {"weight": None}, {}, "weight is missing"),
        ("quark_mxfp4", {}, {"global_quant_config/weight/dtype": "fp6_e3m2"}, "fp6_e3m2"),
        ("quark_mxfp4", {}, {"global_quant_config/weight/dtype": "fp8_e4m3"}, "weight is uint8"),
        ("quark_mxfp4", {}, {"global_quant_config/weight": [{}, {}]}, "2 stages"),
        ("quark_mxfp4", {}, {"exclude": ["*down*"]}, "'exclude'"),
        ("quark_mxfp4", {"input_rotation": torch.eye(32)}, {}, "input_rotation.*not a Sylvester"),
        ("quark_mxfp4", {"input_rotation": -sylvester(32)}, {}, "input_rotation.*not a Sylvester"),
        ("quark_mxfp4", {"input_rotation": sylvester(32).double()}, {}, "trained"),
        ("quark_mxfp4", {"correction.l1.weight": torch.ones(4, 256)}, {}, "correction.l1.weight, which"),
        ("quark_mxfp4", {"weight_scale": torch.full((128, 8), 255, dtype=torch.uint8)}, {}, "scale holds a NaN"),
        ("quark_fp8", {"weight": torch.full((128, 256), -torch.nan).to(FP8.dtype)}, {}, "weight holds a NaN"),
        ("quark_fp8", {"input_scale": torch.tensor(torch.inf)}, {}, "input_scale holds a NaN"),
        ("ct_w4a16", {"weight_scale": torch.full((128, 2), torch.nan)}, {}, "scale holds a NaN"),
        ("ct_nvfp4", {"weight_global_scale": torch.zeros(1)}, {}, "global_scale holds a NaN or an infinity"),
        ("ct_nvfp4", {"input_global_scale": None}, {}, "input_global_scale is missing"),
        ("ct_mxfp4_hadamard", {}, {f"{ROTATION}/head_dim": 48}, "rotation is not supported"),
        ("gptq_sym", {"g_idx": torch.arange(256).flip(0) // 128}, {}, "act-order"),
        ("gptq_sym", {"g_idx": None}, {"desc_act": True}, "act-order"),
        ("gptq_sym", {}, {"bits": 3}, "3-bit"),
        ("gptq_sym", {}, {"bits": 8}, "contradicts"),
        ("gptq_sym", {}, {"group_size": 64}, "contradicts"),
        ("gptq_sym", {}, {"checkpoint_format": "marlin"}, "marlin"),
        ("awq_gemm", {}, {"version": "gemv"}, "gemv"),
        ("awq_gemm", {"qzeros": None}, {}, "qzeros is missing"),
        ("modelopt_fp8", {}, {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("modelopt_nvfp4", {"pre_quant_scale": torch.ones(256)}, {}, "pre_quant_scale"),
        ("quark_fp8", {"input_scale": None}, {}, "input_scale is missing"),
        ("quark_fp8", {"input_scale": torch.ones(256)}, {}, "one number"),
        ("quark_fp8", {}, {"global_quant_config/input_tensors/is_dynamic": True}, "input_scale, which"),
        ("quark_fp8", {}, {"global_quant_config/input_tensors/is_dynamic": "false"}, "true or false"),
        ("quark_fp8", {}, {"global_quant_config/output_tensors": {"dtype": "int8"}}, "outputs are quantized"),
        ("ct_w8a8", {"input_zero_point": torch.ones(1).char()}, {}, "input_zero_point"),
        ("ct_w8a8", {}, {f"{GROUP}/input_activations/symmetric": False}, "zero points"),
        ("ct_w8a8", {}, {f"{GROUP}/weights/type": "float"}, "weight is int8"),
        ("ct_w8a8", {}, {f"{GROUP}/weights/num_bits": 4}, "outside -8 to 7"),
        ("ct_w8a8", {}, {f"{GROUP}/targets": ["re:.*attn"]}, "'targets'"),
        ("ct_w8a8", {}, {f"{GROUP}/weights": None}, "lacks 'weights'"),
        ("ct_fp8_dynamic", {"weight": torch.ones(128, 256)}, {}, "weight is float32"),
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
        ("ct_w4a16", {"quant_method": "hqq"}, "quantized by 'hqq'"),
        ("ct_mxfp4_hadamard", {f"{ROTATION}/type": "random-hadamard"}, "random-hadamard matrix to the input"),
        ("ct_mxfp4_hadamard", {f"{ROTATION}/randomize": True}, "permuted hadamard"),
        ("ct_mxfp4_hadamard", {f"{ROTATION}/apply": [{"location": "output", "targets": ["x"]}]}, "to the output"),
        ("ct_mxfp4_hadamard", {f"{ROTATION}/apply": [{"location": "input", "targets": ["Linear"]}]}, "'lm_head': its"),
        ("quark_mxfp4", {"algo_config": [{"name": "rotation", "r3": True}]}, "rotates queries"),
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
    loaded = ng.load(write(tmp_path, tensors, config | extra, shards=2))
    expected = weight.float() * torch.kron(scale, torch.ones(128, 128))[:130, :300]
    assert torch.equal(ng.dequantize(loaded["mlp.weight"]), expected)
    assert scheme_of(tmp_path, "mlp") == ng.nn.Scheme(activations, "fp8_block128")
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
