"""The activation functions, in float64."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]


def times_sigmoid(x: Doubles, of: Doubles) -> Doubles:
    return np.asarray(x / (1 + np.exp(-of)))


ACTIVATIONS: dict[str, Callable[[Doubles], Doubles]] = {
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: times_sigmoid(x, x),
    "gelu_tanh": lambda x: times_sigmoid(x, 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
}


def activate(y: Doubles, activation: str | None) -> Doubles:
    if activation is None:
        return y
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; use None or one of {', '.join(ACTIVATIONS)}")
    with np.errstate(all="ignore"):
        return ACTIVATIONS[activation](y)
