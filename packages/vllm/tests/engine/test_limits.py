"""What the plug-in leaves alone or refuses, and what its config must survive."""

import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import narrowgemm as ng
from harness.vllm_engine import EngineError, run, values
from harness.vllm_models import (
    FIXTURES,
    FLOATS,
    check,
    float_model,
    observe,
    saved,
    stored_llama,
)


def test_without_the_flag_nothing_is_ours(tmp_path):
    seen = run(observe, saved(float_model("llama"), tmp_path), quantization=None)
    check(seen, float_model("llama"), set(), FLOATS)
    assert not seen["log"]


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
