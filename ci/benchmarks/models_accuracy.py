"""How far each scheme moves SmolLM2-135M-Instruct's predictions, with every decoder layer's linear layers quantized.

    PYTHONPATH=ci python -m benchmarks.models_accuracy                # about a minute for each scheme on one core
    PYTHONPATH=ci python -m benchmarks.models_accuracy --device cuda

The weights and the activations go through narrowgemm's quantizers. On a CPU their values are then multiplied by
torch's float32 matmul, since the reference GEMM is slow; on a GPU the layers run as they are. The scores are over
4,096 tokens of the Python language reference's chapter on compound statements, as `pydoc_data` has it. Calibration
sees the chapter on the execution model and the opening of Alice's Adventures in Wonderland, and none of those tokens.
It exits with 1 if the transforms miss a target.
"""

import argparse
import copy
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import narrowgemm as ng
from harness.models import quantized_input
from narrowgemm.nn import Scheme

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALICE = Path(__file__).with_name("models_text.txt").read_text()  # Lewis Carroll, 1865; in the public domain
WINDOWS, WINDOW = 4, 1024
BOTH = {"smoothing": 0.5, "hadamard": 32}
SCHEMES = [
    Scheme("mxfp4", "mxfp4"),
    Scheme("mxfp4", "mxfp4", **BOTH),
    Scheme("fp8_row", "mxfp4"),
    Scheme("fp8_row", "mxfp4", **BOTH),
    Scheme("fp8_row", "mxfp4", hadamard=32),
    Scheme("fp8_row", "fp8_row"),
    Scheme("fp8_group128", "fp8_block128"),
    Scheme("int8_row", "int8_row"),
    Scheme(None, "mxfp4"),
    Scheme(None, "int4_group128"),
    Scheme(None, "int4:float32:1x32:zero_point"),
    Scheme(None, "nvfp4"),
    Scheme("fp8_row", "int4_group128", **BOTH),
    Scheme("fp8_row", "nvfp4", **BOTH),
]
TARGETS = {(SCHEMES[0], SCHEMES[1]): 0.4, (SCHEMES[2], SCHEMES[3]): 0.6}  # the second's KL over the first's


def texts(source):
    """The windows that calibration sees, and those that are scored."""
    tokenizer = partial(AutoTokenizer.from_pretrained(source), return_tensors="pt", truncation=True)
    scored = tokenizer(topics["compound"], max_length=WINDOWS * WINDOW).input_ids.view(WINDOWS, 1, WINDOW)
    return [tokenizer(text, max_length=WINDOW).input_ids for text in (topics["execmodel"], ALICE)], scored


def bits_per_weight(model):
    """Of the quantized layers, with their scales."""
    weights = [layer.weight for layer in model.modules() if isinstance(layer, ng.nn.Linear)]
    return 8 * sum(weight.nbytes for weight in weights) / sum(weight.numel() for weight in weights)


def multiply_in_torch(model):
    """q, k and v quantize their input alike, as do gate and up, so only the first of each does it."""
    latest = {}

    def forward(layer, weight, x):
        if latest.get("x") is not x:
            latest.update(x=x, values=x if layer.activations is None else ng.dequantize(quantized_input(layer, x)))
        return latest["values"] @ weight.T

    for layer in model.modules():
        if isinstance(layer, ng.nn.Linear):
            layer.forward = partial(forward, layer, ng.dequantize(layer.weight.qtensor))


def log_probabilities(model, windows):
    return (model(window.to(model.device), use_cache=False).logits[0].log_softmax(-1) for window in windows)


def scores(model, windows, baselines):
    """The KL divergence from the float model, the perplexity, and the share of tokens with the same best guess."""
    rows = []
    for window, baseline, own in zip(windows, baselines, log_probabilities(model, windows), strict=True):
        loss = -own[:-1].gather(1, window[0, 1:, None].to(own.device)).mean()
        divergence = torch.nn.functional.kl_div(own, baseline, reduction="batchmean", log_target=True)
        rows.append(torch.stack([divergence, loss, (own.argmax(-1) == baseline.argmax(-1)).float().mean()]))
    divergence, loss, agreement = torch.stack(rows).mean(0)
    return float(divergence), float(loss.exp()), float(agreement)


def measure(source, schemes, device):
    """Whether every target among `schemes` is met."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(device)
    samples, windows = texts(source)
    baselines, divergences = list(log_probabilities(model, windows)), {}
    print("| Activations | Weights | Transforms | KL divergence | Perplexity | Same top token | Bits per weight |")

    def calibrate(model):
        for ids in samples:
            model.model(ids.to(device), use_cache=False)

    for scheme in [None, *schemes]:
        candidate, names, bits = copy.deepcopy(model), "float | float | ", ""
        if scheme is not None:
            wanted = calibrate if scheme.needs_calibration else None
            ng.quantize_model(candidate, {"*layers.*": scheme}, calibrate=wanted, progress=False)
            transforms = ", ".join(name for name in BOTH if getattr(scheme, name))
            names = f"{scheme.activations or 'float'} | {scheme.weights} | {transforms}"
            bits = f"{bits_per_weight(candidate):.2f}"
        if device == "cpu":
            multiply_in_torch(candidate)
        divergences[scheme], perplexity, agreement = scores(candidate, windows, baselines)
        print(f"| {names} | {divergences[scheme]:.3f} | {perplexity:.2f} | {agreement:.1%} | {bits} |", flush=True)
    met = True
    for (plain, transformed), target in TARGETS.items():
        if plain in divergences and transformed in divergences:
            ratio = divergences[transformed] / divergences[plain]
            print(f"{plain.activations} x {plain.weights}: {ratio:.2f} of the plain KL, for a target of {target}")
            met &= ratio <= target
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(SCHEMES)), help="indices into the table")
    options = parser.parse_args()
    with torch.no_grad():
        sys.exit(not measure(options.model, [SCHEMES[row] for row in options.rows], options.device))
