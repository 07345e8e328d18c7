"""Checking every element that a model's quantized layers give while it runs."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import narrowgemm as ng
from narrowgemm.backend import GemmKernel, journal
from narrowgemm.testing import check_gemm, check_quantized


def quantizer_options(layer):
    static = "global_scale" if layer.activations.global_scale else "scale"
    return {static: layer.input_scale, "multiplier": layer.input_multiplier, "hadamard": layer.hadamard}


def quantized_input(layer, x):
    return x if layer.activations is None else ng.quantize(x, layer.activations, **quantizer_options(layer))


def check_on_cpu(layer, x, y):
    """Against the numpy reference: the activations' bytes, then each output's share of its bound."""
    a = quantized_input(layer, x)
    if layer.activations is not None:
        check_quantized(a, x, **quantizer_options(layer))
    return check_gemm(y, a, layer.weight, bias=layer.bias)


@dataclass
class Findings:
    kernels: list[str] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)


@contextmanager
def checking(model):
    """Inside it, each call of a quantized layer is checked. Yields the GEMM kernels that ran, and the errors."""
    findings = Findings()
    with ExitStack() as hooks, journal() as ran:
        for layer in model.modules():
            if isinstance(layer, ng.nn.Linear):
                hook = layer.register_forward_hook(
                    lambda layer, x, y: findings.shares.append(check_on_cpu(layer, x[0], y))
                )
                hooks.enter_context(hook)
        yield findings
    findings.kernels = [choice.kernel.name for choice in ran if isinstance(choice.kernel, GemmKernel)]


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm())
