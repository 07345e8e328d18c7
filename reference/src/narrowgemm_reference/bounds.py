"""How far each element of a kernel's output may lie from the exact result.

Everything here takes numpy arrays, or torch tensors on any device with quantized operands given by their values.
"""

from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from .activations import activate
from .arrays import Values, doubles, library, zeros
from .gate import Gate
from .product import (
    Operand,
    contract,
    expert_bias,
    groups,
    integer_gemm,
    linear,
    masked_rows,
    matrix_of,
    output_columns,
    values_of,
)

# c in `c * sum(|a * w|)`. docs/numbers.md has the measurements behind each.
ACCUMULATORS = {
    "float64": 2.0**-23,
    "int32": 2.0**-22,
    "float32": 2.0**-18,
    "hopper_float32": 2.0**-13,
    "hopper_folded": 2.0**-7 + 2.0**-12,
    "hopper_fp8": 2.0**-7,
    "hopper_fp8_fast": 2.0**-1,
}

FLOAT32_ROUNDING = 2.0**-24
_STEEPEST_ACTIVATION = 1.13  # the greatest slope of gelu_tanh; silu's is 1.10
_ACTIVATION_ERROR = 2.0**-21  # GPUs approximate exp2 and reciprocals to two ulp each


class MismatchError(AssertionError):
    """An output element lies outside its bound."""


@dataclass(frozen=True)
class Expected:
    """The exact outputs and each one's bound, for an output type whose greatest value is `largest`."""

    value: Values
    bound: Values
    largest: float

    def check(self, actual: Values) -> float:
        """Check every element, and return the greatest share of its bound that any one uses."""
        if actual.shape != self.value.shape:
            raise MismatchError(f"the output has shape {list(actual.shape)}, not {list(self.value.shape)}")
        xp = library(actual)
        with np.errstate(all="ignore"):
            actual = doubles(actual)
            error = abs(actual - self.value)
            overflowed = xp.isinf(actual) & (xp.sign(actual) * self.value + self.bound > self.largest)
            both_nan = xp.isnan(actual) & xp.isnan(self.value)
            # A kernel may make NaN of an infinite operand, but neither a number nor the other infinity.
            unconstrained = xp.isinf(self.bound) & (xp.isfinite(self.value) | xp.isnan(actual))
            share = xp.where((error == 0) | overflowed | both_nan | unconstrained, 0, error / self.bound)
        wrong = ~(share <= 1)
        if wrong.any():
            at = tuple(xp.argwhere(wrong)[0].tolist())
            raise MismatchError(
                f"{int(wrong.sum())} of {np.prod(wrong.shape)} elements are out of bounds; the first, at {list(at)}, "
                f"is {float(actual[at]):.9g} and should be {float(self.value[at]):.9g} "
                f"within {float(self.bound[at]):.3g}"
            )
        return 0.0 if 0 in share.shape else float(share.max())


class Estimate(NamedTuple):
    """Exact values, and how far a kernel's may lie from them. Each method follows one more step of the kernel."""

    value: Values
    error: Values

    def rounded(self, dtype: DTypeLike) -> "Estimate":
        info = ml_dtypes.finfo(dtype)
        spacing = (float(info.eps) * (abs(self.value) + self.error)).clip(min=float(info.smallest_subnormal))
        xp = library(self.value)
        return Estimate(self.value, xp.where(xp.isinf(self.error), np.inf, self.error + spacing / 2))

    def stored(self, dtype: DTypeLike) -> "Estimate":
        """Rounded for a later step to read. Nothing is known of a value that may have overflowed."""
        value, error = self.rounded(dtype)
        overflows = abs(value) + self.error > float(ml_dtypes.finfo(dtype).max)
        return Estimate(value, library(value).where(overflows, np.inf, error))

    def activated(self, activation: str | None) -> "Estimate":
        exact = activation in (None, "relu")
        error = self.error if exact else _STEEPEST_ACTIVATION * self.error + _ACTIVATION_ERROR * abs(self.value)
        return Estimate(activate(self.value, activation), error)

    def gated(self, gate: Gate) -> "Estimate":
        xp, (g, u) = library(self.value), gate.columns(self.value.shape[-1])
        activated, up = gate.factors(self.value)
        clamped = Estimate(self.value[..., g].clip(max=gate.limit or np.inf), self.error[..., g])
        g_error, u_error = clamped.activated(gate.activation).error, self.error[..., u]
        error = g_error * (abs(up) + u_error) + abs(activated) * (u_error + FLOAT32_ROUNDING * abs(gate.beta))
        error = error + 4 * FLOAT32_ROUNDING * abs(activated * up)
        return Estimate(activated * up, xp.where(xp.isinf(g_error) | xp.isinf(u_error), np.inf, error))

    def output(self, dtype: DTypeLike) -> Expected:
        return Expected(*self.rounded(dtype), float(ml_dtypes.finfo(dtype).max))


def magnitude(a: Operand, w: Operand) -> Values:
    """`sum(|a * w|)` for each output element."""
    return contract(a, w, lambda a_rows, w_rows: abs(a_rows) @ abs(w_rows).swapaxes(-1, -2))


def accumulated(value: Values, magnitude: Values, accumulator: str, biased: bool) -> Estimate:
    """A product, with its bias if `biased`, as that accumulator leaves it."""
    if accumulator not in ACCUMULATORS:
        raise ValueError(f"accumulator is {accumulator!r}; use one of {', '.join(ACCUMULATORS)}")
    error = ACCUMULATORS[accumulator] * magnitude
    return Estimate(value, error + FLOAT32_ROUNDING * abs(value) if biased else error)


def _free_past(counts: Values | None, dense: Expected) -> Expected:
    if counts is None:
        return dense
    masked, xp = masked_rows(counts, dense.value.shape[-2]), library(dense.value)
    return Expected(xp.where(masked, 0, dense.value), xp.where(masked, np.inf, dense.bound), dense.largest)


@np.errstate(all="ignore")
def expect(
    a: Operand,
    w: Operand,
    *,
    bias: Values | None = None,
    activation: str | None = None,
    gate: Gate | None = None,
    out_dtype: DTypeLike = np.float32,
    accumulator: str = "float32",
    offsets: Values | None = None,
    gather: Values | None = None,
    counts: Values | None = None,
) -> Expected:
    """The exact result of `gemm`, with a bound of one output rounding plus `c * sum(|a * w|)` per element.

    A gate adds the roundings of `g` and `u`. Rows past the last offset are zero, and those past a count are free.
    An int32 output is the raw product, and exact.
    """
    columns = output_columns(w, activation, gate)

    def product(a: Operand, w: Operand, bias: Values | None) -> Expected:
        y = accumulated(linear(a, w, bias), magnitude(a, w), accumulator, bias is not None)
        return (y.stored(out_dtype).gated(gate) if gate else y.activated(activation)).output(out_dtype)

    if np.dtype(out_dtype) == np.int32:
        exact = integer_gemm(a, w, offsets=offsets, gather=gather).astype(np.float64)
        return _free_past(counts, Expected(exact, np.zeros_like(exact), np.inf))
    if offsets is None:
        return _free_past(counts, product(a, w, bias))
    values = values_of(a)
    shape = (len(values if gather is None else gather), columns)
    value, bound = zeros(shape, values), zeros(shape, values)
    for expert, rows in groups(offsets, len(value)):
        part = product(
            values[rows if gather is None else gather[rows]], matrix_of(w, expert), expert_bias(bias, expert)
        )
        value[rows], bound[rows] = part.value, part.bound
    return Expected(value, bound, float(ml_dtypes.finfo(out_dtype).max))
