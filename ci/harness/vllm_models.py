"""Small models for vLLM's engine, and the comparison of what it serves with our own model.

An engine's weights must equal those of our own model exactly. Its log-probabilities are held to that model's too, but
not to the bit: the two round their attention and norms differently, which moves some quantized activations by a step.
"""

import json
from pathlib import Path

import torch
import transformers

import narrowgemm as ng
from harness.vllm_engine import PROMPT, values
from narrowgemm._cli import main
from narrowgemm.nn import Scheme

PACKAGES = Path(__file__).parents[2] / "packages"
FOLDERS = (PACKAGES / "narrowgemm/tests/checkpoints", PACKAGES / "vllm/tests/engine/checkpoints")
FIXTURES = {path.name: path for folder in FOLDERS for path in folder.iterdir()}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
ATTENTION, MLP, EXPERTS = {"qkv_proj", "o_proj"}, {"gate_up_proj", "down_proj"}, {"routed_experts"}
SIZES = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
FLOATS, EIGHT_BITS, FOUR_BITS = 0.02, 0.06, 0.2  # the tolerances, by the activations' width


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
