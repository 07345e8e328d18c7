"""SmolLM2-135M-Instruct through transformers, with every decoder layer's linear layers quantized.

    PYTHONPATH=ci python -m benchmarks.models_smollm perplexity    # on the CPU
    PYTHONPATH=ci python -m benchmarks.models_smollm layers        # the first four, on the GPU against the CPU

The text is the opening of Lewis Carroll's Alice's Adventures in Wonderland (1865), which is in the public domain.
"""

import argparse
import copy
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import narrowgemm as ng

from .models_checks import checking, relative_error, stored_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [
    ("fp8_row", "fp8_row"),
    ("fp8_tensor", "fp8_tensor"),
    ("bf8_row", "bf8_row"),
    ("int8_row", "int8_row"),
    ("fp8_group128", "fp8_block128"),
    ("mxfp8", "mxfp8"),
    ("fp8_row", "int4_group128"),
    ("fp8_row", "mxfp4"),
    ("mxfp8", "mxfp4"),
    ("mxfp4", "mxfp4"),
    (None, "int8_row"),
    (None, "fp8_row"),
    (None, "int4_group128"),
    (None, "mxfp4"),
]
LAYERS, LAYER_TOKENS = 4, 77


def tokens(source):
    text = Path(__file__).with_name("models_text.txt").read_text()
    return AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids


def quantized(model, pair):
    return ng.quantize_model(copy.deepcopy(model), {"*layers.*": pair})


def perplexity(source, pairs, _device):
    model, ids = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), tokens(source)
    baseline = model(ids).logits[0, :-1].log_softmax(-1)
    print(f"{ids.numel()} tokens; float32 between the layers; lm_head is unquantized")
    print("| Activations | Weights | Perplexity | KL divergence | Same top token | Decoder MB |")
    for pair in [None, *pairs]:
        candidate = model if pair is None else quantized(model, pair)
        scores = candidate(ids).logits[0, :-1].log_softmax(-1)
        value = scores.gather(1, ids[0, 1:, None]).mean().neg().exp()
        divergence = (baseline.exp() * (baseline - scores)).sum(-1).mean()
        agreement = (scores.argmax(-1) == baseline.argmax(-1)).float().mean()
        megabytes = stored_bytes(copy.deepcopy(candidate.model.layers).bfloat16()) / 1e6
        names = " | ".join(name or "unquantized" for name in pair or (None, None))
        print(f"| {names} | {value:.2f} | {divergence:.3f} | {agreement:.1%} | {megabytes:.0f} |", flush=True)


def layers(source, pairs, device):
    """Each linear layer is checked on the input that it really got, since a rounding can flip a later code."""
    model = AutoModel.from_pretrained(source, dtype=torch.bfloat16, num_hidden_layers=LAYERS)
    ids = tokens(source)[:, :LAYER_TOKENS]
    unquantized = model(ids).last_hidden_state
    for pair in pairs:
        on_cpu = quantized(model, pair)
        on_device = quantized(copy.deepcopy(model).to(device), pair)
        for (name, ours), theirs in zip(on_device.state_dict().items(), on_cpu.state_dict().values(), strict=True):
            assert torch.equal(ours.cpu().view(torch.uint8), theirs.view(torch.uint8)), f"{name} differs"
        with checking(on_device) as findings:
            actual = on_device(ids.to(device)).last_hidden_state
        expected = on_cpu(ids).last_hidden_state
        print(
            f"{pair[0]} x {pair[1]} on {device}: weights equal the CPU's bytes; {findings}; hidden states differ from "
            f"the CPU's by {relative_error(actual, expected):.2%}, and from bf16's by "
            f"{relative_error(actual, unquantized):.2%}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["perplexity", "layers"])
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--device", default="cuda", help="for layers")
    parser.add_argument("--pairs", type=int, nargs="+", default=range(len(PAIRS)), help="indices into PAIRS")
    arguments = parser.parse_args()
    with torch.no_grad():
        task = perplexity if arguments.task == "perplexity" else layers
        task(arguments.model, [PAIRS[index] for index in arguments.pairs], arguments.device)
