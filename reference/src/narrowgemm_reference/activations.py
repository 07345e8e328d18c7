"""The activation functions, in float64."""

import math
from collections.abc import Callable

import numpy as np

from .arrays import Values, library


def times_sigmoid(x: Values, of: Values) -> Values:
    return x / (1 + library(of).exp(-of))


ACTIVATIONS: dict[str, Callable[[Values], Values]] = {
    "relu": lambda x: x.clip(min=0),
    "silu": lambda x: times_sigmoid(x, x),
    "gelu_tanh": lambda x: times_sigmoid(x, 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
}


def activate(y: Values, activation: str | None) -> Values:
    if activation is None:
        return y
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; use None or one of {', '.join(ACTIVATIONS)}")
    with np.errstate(all="ignore"):
        return ACTIVATIONS[activation](y)
