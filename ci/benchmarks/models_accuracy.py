"""How far each scheme moves SmolLM2-135M-Instruct's predictions, with every decoder layer's linear layers quantized.

    PYTHONPATH=ci python -m benchmarks.models_accuracy                # a minute or two for each scheme on one core
    PYTHONPATH=ci python -m benchmarks.models_accuracy --device cuda

The weights and the activations go through narrowgemm's quantizers. On a CPU their values are then multiplied by
torch's float32 matmul, since the reference GEMM is slow; on a GPU the layers run as they are. The scores are over
4,096 tokens of the Python language reference's chapter on compound statements, as `pydoc_data` has it. Calibration
sees the chapter on the execution model and the opening of Alice's Adventures in Wonderland, and none of those tokens.
It exits with 1 if the transforms miss a target.
"""

import copy
import sys
from functools import partial
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import narrowgemm as ng

from .models_checks import quantized_input, stored_bytes
from .models_smollm import command_line, tokens
from .models_speed import SCHEMES

WINDOWS, WINDOW = 4, 1024
TARGETS = {(SCHEMES[0], SCHEMES[1]): 0.4, (SCHEMES[2], SCHEMES[3]): 0.6}  # the second's KL over the first's


def texts(source):
    """The windows that calibration sees, and those that are scored."""
    tokenizer = partial(AutoTokenizer.from_pretrained(source), return_tensors="pt", truncation=True)
    scored = tokenizer(topics["compound"], max_length=WINDOWS * WINDOW).input_ids.view(WINDOWS, 1, WINDOW)
    return [tokenizer(topics["execmodel"], max_length=WINDOW).input_ids, tokens(source)], scored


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
    print("| Activations | Weights | Transforms | KL divergence | Perplexity | Same top token | Decoder MB |")

    def calibrate(model):
        for ids in samples:
            model.model(ids.to(device), use_cache=False)

    for scheme in [None, *schemes]:
        candidate, names = copy.deepcopy(model), "float | float | "
        if scheme is not None:
            wanted = calibrate if scheme.needs_calibration else None
            ng.quantize_model(candidate, {"*layers.*": scheme}, calibrate=wanted, progress=False)
            names = f"{scheme.activations or 'float'} | {scheme.weights} | {'both' if scheme.hadamard else ''}"
        megabytes = stored_bytes(copy.deepcopy(candidate.model.layers).bfloat16()) / 1e6
        if device == "cpu":
            multiply_in_torch(candidate)
        divergences[scheme], perplexity, agreement = scores(candidate, windows, baselines)
        print(f"| {names} | {divergences[scheme]:.3f} | {perplexity:.2f} | {agreement:.1%} | {megabytes:.0f} |")
    met = True
    for (plain, transformed), target in TARGETS.items():
        if plain in divergences and transformed in divergences:
            ratio = divergences[transformed] / divergences[plain]
            print(f"{plain.activations} x {plain.weights}: {ratio:.2f} of the plain KL, for a target of {target}")
            met &= ratio <= target
    return met


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(not measure(*command_line(__doc__, SCHEMES, "cpu")))
