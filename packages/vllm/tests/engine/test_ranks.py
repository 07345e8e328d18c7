"""Tensor and expert parallelism: two ranks against one."""

import torch

from harness.vllm_engine import run
from harness.vllm_exports import export
from harness.vllm_models import (
    FIXTURES,
    FLOATS,
    converted,
    distance,
    expected_of,
    float_model,
    our_model,
    reloading,
    saved,
    stored_llama,
)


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
