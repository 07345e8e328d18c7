"""SmolLM2-135M-Instruct's first four decoder layers, quantized, on the GPU against the CPU.

    PYTHONPATH=ci python -m benchmarks.models_smollm

The text is the opening of Lewis Carroll's Alice's Adventures in Wonderland (1865), which is in the public domain.
"""

import argparse
import copy
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import narrowgemm as ng

from .models_checks import checking, relative_error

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


def command_line(description, cases, device):
    """The model's source, the chosen ones among `cases`, and the device."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--device", default=device)
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(cases)), help="indices into the table")
    options = parser.parse_args()
    return options.model, [cases[index] for index in options.rows], options.device


if __name__ == "__main__":
    with torch.no_grad():
        layers(*command_line(__doc__, PAIRS, "cuda"))
