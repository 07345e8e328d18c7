"""Real model classes from transformers and diffusers."""

import copy

import pytest
import torch
from diffusers import WanTransformer3DModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import narrowgemm as ng
from benchmarks import models_accuracy
from harness import on
from harness.models import checking, relative_error
from narrowgemm.backend import journal

MIXED_MX = {"*to_out.0": ("mxfp8", "mxfp4"), "*ffn.net.2": ("mxfp8", "mxfp4"), "*": ("mxfp4", "mxfp4")}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def wan(blocks):
    """A small model with random weights, and its inputs."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 128, "ffn_dim": 512, "text_dim": 64, "freq_dim": 32}
    model = WanTransformer3DModel(num_layers=blocks, **sizes).bfloat16().eval()
    video = torch.randn(1, model.config.in_channels, 3, 6, 10, dtype=torch.bfloat16)
    return model, (video, torch.tensor([500]), torch.randn(1, 12, 64, dtype=torch.bfloat16))


def test_wan_runs_with_a_mixed_plan():
    model, inputs = wan(blocks=2)
    expected = model(*inputs).sample
    plan = {f"blocks.{pattern}": pair for pattern, pair in MIXED_MX.items()}
    with checking(ng.quantize_model(model, plan)) as findings:
        sample = model(*inputs).sample
    activations = [layer.activations for layer in model.modules() if isinstance(layer, ng.nn.Linear)]
    assert (activations.count("mxfp4"), activations.count("mxfp8"), len(findings.shares)) == (14, 6, 20)
    assert (sample.dtype, model.dtype) == (torch.bfloat16, torch.bfloat16)
    assert 0 < relative_error(sample, expected) < 0.15


@pytest.fixture
def wan_block():
    (model, inputs), seen = wan(blocks=1), []
    with model.blocks[0].register_forward_pre_hook(lambda _, arguments: seen.append(arguments)):
        model(*inputs)
    block = ng.quantize_model(model.blocks[0], MIXED_MX)
    return block, seen[0], block(*seen[0])


@on("gfx950")
def test_a_wan_block_runs_on_the_flydsl_kernels(wan_block, machine):
    block, arguments, expected = wan_block
    arguments = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(machine.device), arguments)
    with ng.use(backend="flydsl"), checking(block.to(machine.device)) as findings, journal() as ran:
        actual = block(*arguments)
    assert sorted(findings.kernels) == ["flydsl.gfx950.a4w4"] * 7 + ["flydsl.gfx950.a8w4"] * 3
    assert all(choice.kernel.backend != "reference" for choice in ran)
    assert block.ffn.net[2].weight.layout == "aiter_gfx950"
    assert relative_error(actual, expected) < 0.01


@pytest.mark.exhaustive
def test_smollm2_keeps_its_perplexity_in_fp8():
    model = AutoModelForCausalLM.from_pretrained(models_accuracy.MODEL, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(models_accuracy.MODEL)(models_accuracy.ALICE, return_tensors="pt").input_ids
    quantized = ng.quantize_model(copy.deepcopy(model), {"lm_head": None, "*": ("fp8_row", "fp8_row")})
    assert 1 < (quantized(ids, labels=ids).loss - model(ids, labels=ids).loss).exp() < 1.05
