"""Float checkpoints, quantized as a real engine loads them."""

import json

import narrowgemm as ng
from harness.vllm_engine import compile_as_on_a_gpu, run
from harness.vllm_models import (
    ATTENTION,
    EIGHT_BITS,
    EXPERTS,
    FLOATS,
    MLP,
    check,
    float_model,
    observe,
    saved,
)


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


def test_a_model_that_is_compiled_as_on_a_gpu_has_its_norms_and_gates_fused(tmp_path, monkeypatch):
    """Graphs end at each attention, so the second layer's sum is one that an earlier graph made."""
    compile_as_on_a_gpu(monkeypatch)
    plan, model = {"model.layers.*": ("int8_row", "mxfp4")}, float_model("llama", num_hidden_layers=2)
    seen = run(observe, saved(model, tmp_path), plan=plan, enforce_eager=False)
    check(seen, ng.quantize_model(model, plan), ATTENTION | MLP, EIGHT_BITS)
    assert (seen["normed_quantizers"], seen["gated_gemms"]) == (3, 2)
