"""Which MLPs have their gate moved into a GEMM. The cases share an engine, whose start takes most of the time."""

from types import SimpleNamespace
from unittest import mock

import torch
import transformers

import narrowgemm as ng
from harness.vllm_engine import run, values

HIDDEN, INNER = 256, 128


def in_turn(mlp, x):
    return mlp.gate(mlp.first(x)[0])


def with_the_bias_added_later(mlp, x):
    y, bias = mlp.first(x)
    return mlp.gate(y + bias)


def scaled_first(mlp, x):
    return mlp.gate(mlp.first(x)[0] * 2)


def changed_in_place(mlp, x):
    y, _ = mlp.first(x)
    y[..., :INNER].mul_(2)
    return mlp.gate(y)


def read_twice(mlp, x):
    y, _ = mlp.first(x)
    return mlp.gate(y) + y[..., :INNER]


def with_the_gate_used_twice(mlp, x):
    return in_turn(mlp, x) + mlp.gate(x)


def with_the_layer_used_twice(mlp, x):
    return in_turn(mlp, x) + mlp.first(x)[0][..., :INNER]


def depending_on_the_size(mlp, x):
    return in_turn(mlp, x) if len(x) > 64 else scaled_first(mlp, x)


SILU = ("SiluAndMul",)
CASES = {
    "silu": (in_turn, SILU, True),
    "clamped": (in_turn, ("SiluAndMulWithClamp", 0.5, 1.7, 1.0), True),
    "gelu_tanh": (in_turn, ("GeluAndMul", "tanh"), True),
    "exact gelu": (in_turn, ("GeluAndMul",), False),
    "halves swapped": (in_turn, ("MulAndSilu",), False),
    "lora": (in_turn, SILU, False),
} | {
    forward.__name__: (forward, SILU, False)
    for forward in (
        *(with_the_bias_added_later, scaled_first, changed_in_place, read_twice),
        *(with_the_gate_used_twice, with_the_layer_used_twice, depending_on_the_size),
    )
}


def made(config, forward, gate, dtype=torch.float32):
    from vllm.model_executor.layers import activation
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear

    mlp, options = type("Mlp", (torch.nn.Module,), {"forward": forward})(), {"quant_config": config, "prefix": "first"}
    skipped = forward is with_the_bias_added_later
    mlp.first = MergedColumnParallelLinear(HIDDEN, [INNER] * 2, skip_bias_add=skipped, params_dtype=dtype, **options)
    mlp.gate = getattr(activation, gate[0])(*gate[1:])
    return mlp


def in_floats(mlp, forward, gate, x):
    from vllm.model_executor.layers import activation

    weight, bias = values(mlp.first.quant_method.work(mlp.first)[0].w), mlp.first.bias
    added = 0 if mlp.first.skip_bias_add else bias
    own_gate = getattr(activation, gate[0])(*gate[1:])
    return forward(SimpleNamespace(first=lambda x: (x @ weight.T + added, bias), gate=own_gate), x)


def check(engine, name, forward, gate, moves):
    from vllm.config import LoRAConfig

    with mock.patch.object(engine.llm.llm_engine.vllm_config, "lora_config", LoRAConfig() if name == "lora" else None):
        mlp = engine.built(lambda config: made(config, forward, gate))
    for parameter in (mlp.first.bias, mlp.first.weight):
        parameter.weight_loader(parameter, torch.randn(parameter.shape) / 8)
    x = values(ng.quantize(torch.randn(5, HIDDEN), "fp8_row"))
    with ng.backend.journal() as ran:
        torch.testing.assert_close(mlp(x), in_floats(mlp, forward, gate, x), rtol=1e-4, atol=1e-4, msg=name)
    assert any("gate" in choice.problem.features for choice in ran) == moves, name


def moves_on_hopper(engine, scheme):
    plan = {"narrowgemm": {"plan": {"*": scheme}}}
    with ng.use("sm90"), mock.patch.object(engine.llm.llm_engine.vllm_config, "additional_config", plan):
        mlp = engine.built(lambda config: made(config, in_turn, SILU, torch.bfloat16))
    assert mlp.first.quant_method.source.scheme.weights == scheme[1]
    return isinstance(mlp.gate, torch.nn.Identity)


def test_a_gate_moves_only_where_the_result_and_the_kernel_stay_the_same(tmp_path):
    @torch.no_grad()
    def job(engine):
        from vllm.config import set_current_vllm_config

        with set_current_vllm_config(engine.llm.llm_engine.vllm_config):
            for name, case in CASES.items():
                check(engine, name, *case)
        assert moves_on_hopper(engine, ("fp8_row", "fp8_row"))
        assert moves_on_hopper(engine, (None, "int4_group128"))
        assert not moves_on_hopper(engine, ("mxfp4", "mxfp4"))

    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
    model.bfloat16().save_pretrained(tmp_path)
    run(job, tmp_path)
