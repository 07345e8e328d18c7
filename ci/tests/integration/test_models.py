"""Real model classes from transformers and diffusers."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

import narrowgemm as ng
from benchmarks import models_smollm
from benchmarks.models_checks import checking, relative_error
from benchmarks.models_speed import WAN_PLANS
from benchmarks.models_wan import block_arguments, wan
from harness import on
from narrowgemm.backend import journal


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_wan_runs_with_a_mixed_plan():
    model, inputs = wan(small=True, blocks=2)
    expected = model(*inputs).sample
    plan = {f"blocks.{pattern}": pair for pattern, pair in WAN_PLANS["mixed MX"].items()}
    with checking(ng.quantize_model(model, plan)) as findings:
        sample = model(*inputs).sample
    activations = [layer.activations for layer in model.modules() if isinstance(layer, ng.nn.Linear)]
    assert (activations.count("mxfp4"), activations.count("mxfp8"), len(findings.shares)) == (14, 6, 20)
    assert (sample.dtype, model.dtype) == (torch.bfloat16, torch.bfloat16)
    assert 0 < relative_error(sample, expected) < 0.15


@pytest.fixture
def wan_block():
    model, inputs = wan(small=True)
    arguments, block = block_arguments(model, inputs), ng.quantize_model(model.blocks[0], WAN_PLANS["mixed MX"])
    return block, arguments, block(*arguments)


@on("gfx950")
def test_a_wan_block_runs_on_the_flydsl_kernels(wan_block, machine):
    block, arguments, expected = wan_block
    arguments = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(machine.device), arguments)
    with ng.use(backend="flydsl"), checking(block.to(machine.device)) as findings, journal() as ran:
        actual = block(*arguments)
    assert sorted(findings.kernels) == ["flydsl.gfx950.a4w4"] * 7 + ["flydsl.gfx950.a8w4"] * 3
    assert all(choice.kernel.backend != "reference" for choice in ran)
    assert block.ffn.net[2].weight.layout == "aiter_gfx950"
    print(f"{findings}; differs from the CPU's by {relative_error(actual, expected):.3%}")
    assert relative_error(actual, expected) < 0.01


@pytest.mark.exhaustive
def test_smollm2_keeps_its_perplexity_in_fp8():
    model = AutoModelForCausalLM.from_pretrained(models_smollm.MODEL, dtype=torch.float32)
    ids = models_smollm.tokens(models_smollm.MODEL)
    quantized = ng.quantize_model(copy.deepcopy(model), {"lm_head": None, "*": ("fp8_row", "fp8_row")})
    assert 1 < (quantized(ids, labels=ids).loss - model(ids, labels=ids).loss).exp() < 1.05
