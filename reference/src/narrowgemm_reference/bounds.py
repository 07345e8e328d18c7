"""How far each element of a kernel's output may lie from the exact product."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from .activations import Doubles, activate
from .product import Operand, contract, gemm
from .quantized import Array

# c in `c * sum(|a * w|)`. docs/numbers.md has the measurements behind each.
ACCUMULATORS = {
    "float64": 2.0**-23,
    "int32": 2.0**-22,
    "float32": 2.0**-18,
    "hopper_float32": 2.0**-13,
    "hopper_fp8": 2.0**-7,
    "hopper_fp8_fast": 2.0**-1,
}

_FLOAT32_ROUNDING = 2.0**-24
_STEEPEST_ACTIVATION = 1.13  # the greatest slope of gelu_tanh; silu's is 1.10
_ACTIVATION_ERROR = 2.0**-21  # GPUs approximate exp2 and reciprocals to two ulp each


class MismatchError(AssertionError):
    """An output element lies outside its bound."""


@dataclass(frozen=True)
class Expected:
    """The exact outputs and each one's bound, for an output type whose greatest value is `largest`."""

    value: Doubles
    bound: Doubles
    largest: float

    def check(self, actual: Array) -> float:
        """Check every element, and return the greatest share of its bound that any one uses."""
        if actual.shape != self.value.shape:
            raise MismatchError(f"the output has shape {list(actual.shape)}, not {list(self.value.shape)}")
        actual = actual.astype(np.float64)
        with np.errstate(all="ignore"):
            error = np.abs(actual - self.value)
            overflowed = np.isinf(actual) & (np.sign(actual) * self.value + self.bound > self.largest)
            both_nan = np.isnan(actual) & np.isnan(self.value)
            unconstrained = np.isinf(self.bound)
            share = np.where((error == 0) | overflowed | both_nan | unconstrained, 0, error / self.bound)
        wrong = ~(share <= 1)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise MismatchError(
                f"{wrong.sum()} of {wrong.size} elements are out of bounds; the first, at {list(at)}, "
                f"is {actual[at]:.9g} and should be {self.value[at]:.9g} within {self.bound[at]:.3g}"
            )
        return float(share.max(initial=0))


def magnitude(a: Operand, w: Operand) -> Doubles:
    """`sum(|a * w|)` for each output element."""
    return contract(a, w, lambda a_rows, w_rows: np.abs(a_rows) @ np.abs(w_rows).T)


def expect(
    a: Operand,
    w: Operand,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    out_dtype: DTypeLike = np.float32,
    accumulator: str = "float32",
) -> Expected:
    """The exact result, with a bound of one output rounding plus `c * sum(|a * w|)` per element."""
    if accumulator not in ACCUMULATORS:
        raise ValueError(f"accumulator is {accumulator!r}; use one of {', '.join(ACCUMULATORS)}")
    linear = gemm(a, w, bias=bias)
    value = activate(linear, activation)
    error = ACCUMULATORS[accumulator] * magnitude(a, w)
    if bias is not None:
        error += _FLOAT32_ROUNDING * np.abs(linear)
    if activation not in (None, "relu"):
        error = _STEEPEST_ACTIVATION * error + _ACTIVATION_ERROR * np.abs(linear)
    info = ml_dtypes.finfo(out_dtype)
    rounding = np.maximum(float(info.eps) * (np.abs(value) + error), float(info.smallest_subnormal)) / 2
    return Expected(value, np.where(np.isinf(error), np.inf, error + rounding), float(info.max))
