"""The plug-in in a real engine, where the reference serves every layer that it takes.

An engine's weights must equal those of our own model exactly. Its log-probabilities are held to that model's too, but
not to the bit: the two round their attention and norms differently, which moves some quantized activations by a step.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import narrowgemm as ng
from harness.vllm_engine import PROMPT, EngineError, compile_as_on_a_gpu, run, values
from harness.vllm_exports import EXPORTS, export
from narrowgemm._cli import main
from narrowgemm.nn import Scheme

FOLDERS = (Path(__file__).parents[3] / "narrowgemm" / "tests" / "checkpoints", Path(__file__).with_name("checkpoints"))
FIXTURES = {path.name: path for folder in FOLDERS for path in folder.iterdir()}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
ATTENTION, MLP, EXPERTS = {"qkv_proj", "o_proj"}, {"gate_up_proj", "down_proj"}, {"routed_experts"}
SIZES = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}


def float_model(kind, seed=0, **sizes):
    extra = {
        "llama": {"attention_bias": True},
        "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
        "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
        "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
        "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 256},
        "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes, **extra[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.3)
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def our_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    return ng.load_model(transformers.AutoModelForCausalLM.from_config(config), folder).eval()


def observe(engine):
    with ng.backend.journal() as ran:
        log_probabilities = engine.log_probabilities()
    return {
        "layers": {name.rpartition(".")[2] for name in engine.ours()},
        "weights": engine.weights(),
        "log_probabilities": log_probabilities,
        "features": {feature for choice in ran for feature in choice.problem.features},
        "gated_gemms": sum("gate" in choice.problem.features and choice.problem.is_product for choice in ran),
        "normed_quantizers": sum(choice.problem.features >= {"norm", "residual"} for choice in ran),
        "log": engine.log,
    }


def distance(log_probabilities, expected):
    """Relative to how far the expected ones are from a uniform guess."""
    ours, theirs = (each - each.mean(-1, keepdim=True) for each in (log_probabilities, expected))
    return float((ours - theirs).norm() / theirs.norm())


def stored_weights(model, name):
    """Of the layer that vLLM calls `name`."""
    parent, _, leaf = name.replace(".attn.", ".self_attn.").replace("block_sparse_moe", "mlp").rpartition(".")
    if parent.endswith("experts"):
        return values(getattr(model.get_submodule(parent), leaf).qtensor)
    return torch.cat(
        [values(model.get_submodule(f"{parent}.{part}").weight.qtensor) for part in FUSED.get(leaf, [leaf])]
    )


@torch.no_grad()
def expected_of(model):
    return model(torch.tensor([PROMPT])).logits[0, :-1].float().log_softmax(-1)


def check(seen, model, layers, tolerance):
    assert seen["layers"] == layers
    for name, weight in seen["weights"].items():
        assert torch.equal(weight, stored_weights(model, name)), name
    assert distance(seen["log_probabilities"], expected_of(model)) < tolerance


FLOATS, EIGHT_BITS, FOUR_BITS = 0.02, 0.06, 0.2  # the tolerances, by the activations' width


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


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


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


def test_a_float_model_is_quantized_as_it_loads_and_again_on_a_reload(tmp_path):
    first, second = (saved(float_model("llama", seed), tmp_path / str(seed)) for seed in (0, 1))

    def job(engine):
        before, addresses = observe(engine), [each.data_ptr() for each in engine.model.parameters()]
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        assert [each.data_ptr() for each in engine.model.parameters()] == addresses, "a CUDA graph would be stale"
        return before, observe(engine)

    results = run(job, first)
    for seed, seen in enumerate(results):
        model = ng.quantize_model(float_model("llama", seed), {"model.layers.*": ("fp8_row", "fp8_row")})
        check(seen, model, ATTENTION | MLP, EIGHT_BITS)
        assert seen["gated_gemms"] == 1
        (summary,) = seen["log"]
        assert "narrowgemm serves 4 of 4 layers" in summary
        assert "model.layers.*.mlp.down_proj (1): narrowgemm, fp8_row x fp8_row" in summary


def test_a_plan_for_floats_with_experts_in_batch_invariant_mode(tmp_path):
    plan = {
        "lm_head": None,
        "*.o_proj": None,
        "*.[qkv]_proj": {"activations": "fp8_tensor", "weights": "fp8_tensor", "input_scale": 0.02},
        "*.experts": {"activations": "fp8_row", "weights": "mxfp4", "hadamard": 32},
    }
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    folder = saved(float_model("qwen3_moe"), tmp_path / "model")
    seen = run(observe, folder, plan=str(tmp_path / "plan.json"), environment={"VLLM_BATCH_INVARIANT": "1"})
    check(seen, ng.quantize_model(float_model("qwen3_moe"), plan), {"qkv_proj"} | EXPERTS, EIGHT_BITS)
    assert "batch_invariant" in seen["features"]
    assert "o_proj (1): vLLM, as the plan leaves it out" in seen["log"][0]


def test_gpt_oss_in_floats(tmp_path):
    plan = {"*.experts": (None, "mxfp4")}
    seen = run(observe, saved(float_model("gpt_oss"), tmp_path), plan=plan)
    check(seen, ng.quantize_model(float_model("gpt_oss"), plan), EXPERTS, FLOATS)


def test_layers_with_no_tuned_kernel_stay_with_vllm(tmp_path):
    seen = run(observe, saved(float_model("llama"), tmp_path), kernels="tuned")
    check(seen, float_model("llama"), set(), FLOATS)
    assert "qkv_proj (1): vLLM, as no tuned kernel for fp8_row x fp8_row of N=512 and K=256" in seen["log"][0]


def test_a_plan_gives_a_checkpoint_other_activations():
    seen = run(observe, FIXTURES["gpt_oss_mxfp4"], plan={"*.experts": ["fp8_row", "mxfp4"]})
    check(seen, our_model(FIXTURES["gpt_oss_mxfp4"]), EXPERTS, EIGHT_BITS)
    assert "experts (1): narrowgemm, fp8_row x mxfp4" in seen["log"][0]


def test_without_the_flag_nothing_is_ours(tmp_path):
    seen = run(observe, saved(float_model("llama"), tmp_path), quantization=None)
    check(seen, float_model("llama"), set(), FLOATS)
    assert not seen["log"]


def stored_llama(folder, seed=0):
    """By `save_pretrained`, with every kind of part, and a head that vLLM keeps in floats."""
    plan = {
        "*.[qkv]_proj": Scheme("fp8_tensor", "fp8_block128", input_scale="calibrated"),
        "*.o_proj": Scheme("fp8_group128", "mxfp4", smoothing=0.5, hadamard=32),
        "*.down_proj": (None, "int4:float32:1x64:zero_point"),
        "*.mlp.*": Scheme("fp8_row", "nvfp4", smoothing=0.5),
        "lm_head": (None, "int8_row"),
    }
    model = ng.quantize_model(float_model("llama", seed), plan, calibrate=lambda model: model(torch.tensor([PROMPT])))
    return model, saved(model, folder)


def converted(kind, plan, folder):
    (folder / "plan.json").write_text(json.dumps(plan))
    source = saved(float_model(kind), folder / "floats")
    assert not main(["convert", str(source), str(folder / "converted"), "--plan", str(folder / "plan.json")])
    return folder / "converted"


def reloading(folder):
    def job(engine):
        before = observe(engine)
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        return before, observe(engine)

    return job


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


def test_a_stored_weight_whose_rows_vllm_moves_between_scale_blocks_is_refused(tmp_path):
    config = transformers.BloomConfig(vocab_size=64, hidden_size=256, n_layer=1, n_head=4)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with pytest.raises(EngineError, match="query_key_value: vLLM moves its rows between the blocks of fp8_block128"):
        run(observe, saved(ng.quantize_model(model, {"*.h.*": (None, "fp8_block128")}), tmp_path))


def test_layers_that_models_or_gpu_only_modes_handle_in_their_own_way(tmp_path):
    """They share an engine, whose start takes most of the time."""

    def job(engine):
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.linear import ColumnParallelLinear, UnquantizedLinearMethod
        from vllm.model_executor.model_loader.weight_utils import default_weight_loader
        from vllm.model_executor.models.deepseek_v2 import DeepSeekV2FusedQkvAProjLinear
        from vllm.model_executor.offloader import UVAOffloader, set_offloader

        from narrowgemm_vllm.vllm_internals import experts_fault

        def linear(config, name="mixer.in_proj"):
            return ColumnParallelLinear(64, 32, bias=False, quant_config=config, prefix=name)

        def as_mamba(config):
            layer = linear(config)
            layer.weight.weight_loader = default_weight_loader
            return layer

        def with_its_own_kernels(config):
            return type("Attention", (torch.nn.Sequential,), {"__module__": "vllm.models.kimi_k3.nvidia"})(
                linear(config)
            )

        def stays(make):
            return isinstance(engine.built(make).quant_method, UnquantizedLinearMethod)

        layer, weight = engine.built(as_mamba), torch.randn(32, 64)
        layer.weight.weight_loader(layer.weight, weight)
        assert torch.equal(values(layer.quant_method.work(layer)[0].w), values(ng.quantize(weight, "fp8_row")))
        with pytest.raises(ValueError, match="code for kimi_k3 gives layers' weights to kernels of its own"):
            engine.built(with_its_own_kernels)
        assert stays(lambda config: linear(config, "attention.kv_b_proj"))
        assert stays(lambda config: DeepSeekV2FusedQkvAProjLinear(64, [32, 32], config, "attention.fused_qkv_a_proj"))
        offloader = UVAOffloader(1 << 20)
        set_offloader(offloader)
        for offloader.uva_offloading in (True, False):
            assert stays(linear) != offloader.uva_offloading

        (experts,) = (each for name, each in engine.ours().items() if "experts" in name)
        parallel = experts.moe_config.moe_parallel_config
        parallel.use_ep, parallel.dp_size = True, 2
        with set_current_vllm_config(engine.llm.llm_engine.vllm_config):
            assert experts_fault(experts, None) is None
            parallel.all2all_backend = "deepep_low_latency"
            assert experts_fault(experts, None) == "its tokens are exchanged by deepep_low_latency"

    run(job, saved(float_model("qwen3_moe"), tmp_path))


def test_a_stored_layer_that_the_model_reads_is_dequantized(tmp_path, monkeypatch):
    monkeypatch.setattr("narrowgemm_vllm.vllm_internals._READ_BY_MODELS", (".o_proj", ".gate_up_proj"))
    model, folder = stored_llama(tmp_path)
    check(run(observe, folder), model, {"qkv_proj", "down_proj"}, EIGHT_BITS)


def test_a_float_weight_that_never_arrives_is_refused(tmp_path):
    file = saved(float_model("llama"), tmp_path) / "model.safetensors"
    save_file({key: value for key, value in load_file(file).items() if "down" not in key}, file, {"format": "pt"})
    with pytest.raises(EngineError, match=r"got no weight for model\.layers\.0\.mlp\.down_proj"):
        run(observe, tmp_path)


def test_a_compiled_graph_is_not_reused_when_a_plans_file_names_other_layers(tmp_path):
    def key(pattern):
        (tmp_path / "plan.json").write_text(json.dumps({pattern: ["fp8_row", "fp8_row"]}))
        plan = str(tmp_path / "plan.json")
        return run(lambda engine: engine.llm.llm_engine.vllm_config.additional_config, folder, plan=plan)

    folder = saved(float_model("llama"), tmp_path / "model")
    assert key("*.o_proj") != key("*.down_proj")


@pytest.mark.parametrize("name", ["ct_w4a16", "gptq_sym", "stored"])
def test_a_config_survives_the_trip_to_another_process(name, tmp_path):
    from narrowgemm_vllm.config import NarrowgemmConfig

    folder = FIXTURES.get(name) or stored_llama(tmp_path)[1]
    config = NarrowgemmConfig.from_config(json.loads((folder / "config.json").read_text())["quantization_config"])
    copy = pickle.loads(pickle.dumps(config))
    assert copy.stored.layers == config.stored.layers if name == "stored" else copy.get_quant_method.args[0] is copy


@pytest.mark.parametrize("name", ["qwen3_moe_ct_w4a16", "quark_fp8"])
def test_another_quantizers_checkpoint_is_reloaded(name, tmp_path):
    other = shutil.copytree(FIXTURES[name], tmp_path / name)
    tensors = load_file(other / "model.safetensors")
    halved = {key: value / 2 for key, value in tensors.items() if key.endswith("weight_scale")}
    save_file(tensors | halved, other / "model.safetensors", {"format": "pt"})
    before, after = run(reloading(other), FIXTURES[name])
    check(after, our_model(other), before["layers"], EIGHT_BITS)
    assert all(torch.equal(weight / 2, after["weights"][key]) for key, weight in before["weights"].items())


def answers(engine):
    shapes = {name.rpartition(".")[2]: tuple(weight.shape) for name, weight in engine.weights().items()}
    return engine.tokens(), engine.log_probabilities(), shapes


def check_two_ranks(folder, splits, dtype="float32", **arguments):
    """`splits` gives, with and without expert parallelism, some weights' shapes on one of the two."""
    tokens, log_probabilities, _ = run(answers, folder, dtype=dtype, **arguments)
    for expert_parallel, shapes in splits.items():
        shared = run(answers, folder, ranks=2, enable_expert_parallel=expert_parallel, dtype=dtype, **arguments)
        assert shapes.items() <= shared[2].items()
        assert distance(shared[1], log_probabilities) < (1e-3 if dtype == "float32" else FLOATS)
        assert shared[0] == tokens


def test_two_ranks_of_a_stored_model(tmp_path):
    check_two_ranks(stored_llama(tmp_path)[1], {False: {"qkv_proj": (256, 256), "o_proj": (256, 128)}})


def test_two_ranks_of_stored_experts(tmp_path):
    folder = converted("gpt_oss", {"*.experts": [None, "mxfp4"], "*_proj": [None, "int8_row"]}, tmp_path)
    check_two_ranks(folder, {False: {"down_proj": (4, 256, 128)}, True: {"down_proj": (2, 256, 256)}})


def test_two_ranks_of_experts_quantized_as_they_load(tmp_path):
    folder, splits = saved(float_model("qwen3_moe"), tmp_path), {False: (4, 256, 128), True: (2, 256, 256)}
    splits = {parallel: {"down_proj": shape} for parallel, shape in splits.items()}
    check_two_ranks(folder, splits, plan={"*": [None, "int4_group128"]})


def test_two_ranks_of_gpt_oss_get_whole_scale_groups():
    check_two_ranks(FIXTURES["gpt_oss_mxfp4"], {False: {"down_proj": (4, 128, 64)}}, dtype="bfloat16")


def test_two_ranks_reload_their_own_experts(tmp_path):
    folder = export(saved(float_model("qwen3_moe").half(), tmp_path), "awq")
    before, after = run(reloading(folder), folder, ranks=2, enable_expert_parallel=True)
    assert torch.equal(after["log_probabilities"], before["log_probabilities"])
    assert distance(after["log_probabilities"], expected_of(our_model(folder))) < FLOATS


def test_a_model_that_is_compiled_as_on_a_gpu_has_its_norms_and_gates_fused(tmp_path, monkeypatch):
    """Graphs end at each attention, so the second layer's sum is one that an earlier graph made."""
    compile_as_on_a_gpu(monkeypatch)
    plan, model = {"model.layers.*": ("int8_row", "mxfp4")}, float_model("llama", num_hidden_layers=2)
    seen = run(observe, saved(model, tmp_path), plan=plan, enforce_eager=False)
    check(seen, ng.quantize_model(model, plan), ATTENTION | MLP, EIGHT_BITS)
    assert (seen["normed_quantizers"], seen["gated_gemms"]) == (3, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"plan": {"*.q_proj": None, "*": ["fp8_row", "mxfp4"]}}, "runs model.layers.0.self_attn.qkv_proj as one GEMM"),
        ({"plan": {"*.dwn_proj": None, "*": ["fp8_row", "mxfp4"]}}, r"pattern '\*.dwn_proj' matches no layer"),
        ({"plan": {"*": ["fp8_row", "mxfp4"], "*.o_proj": None}}, r"pattern '\*.o_proj' has no effect"),
        ({"kernels": "fast"}, "'kernels' is 'fast'"),
    ],
    ids=["split fusion", "misspelt pattern", "overruled pattern", "bad option"],
)
def test_bad_options_are_refused(arguments, message, tmp_path):
    with pytest.raises(EngineError, match=message):
        run(observe, saved(float_model("llama"), tmp_path), **arguments)


@pytest.mark.parametrize("lost", ["k_proj.weight", "k_proj.input_scale", "o_proj.weight_multiplier"])
def test_a_stored_tensor_that_is_missing_is_refused(lost, tmp_path):
    file = stored_llama(tmp_path)[1] / "model.safetensors"
    save_file({key: value for key, value in load_file(file).items() if lost not in key}, file, {"format": "pt"})
    with pytest.raises(EngineError, match=f"tensors of quantized layers, first .*{lost}"):
        run(observe, tmp_path)


def test_an_untested_vllm_is_refused(monkeypatch):
    monkeypatch.setattr("narrowgemm_vllm.config.version", lambda name: "0.37.0")
    with pytest.raises(EngineError, match=r"tested with vLLM 0\.36, and 0\.37\.0 is installed"):
        run(observe, FIXTURES["ct_w4a16"])
