"""What a fused quantizer does before it quantizes, and how closely."""

from dataclasses import dataclass

import numpy as np

from narrowgemm_formats import decode_scale

from .arrays import Array, library, rounded
from .bounds import FLOAT32_ROUNDING, Estimate, Expected, MismatchError
from .gate import Gate
from .quantized import Quantized, as_rows
from .quantizer import encode, quantize

_SUM_ERROR = 2.0**-20  # of the sum of magnitudes, for a float32 reduction along a row


@dataclass(frozen=True)
class Fused:
    """`value` is what is quantized and `residual` the sum, or None. A kernel's value lies from `least` to `greatest`.

    All have the type of `x`.
    """

    value: Array
    residual: Array | None
    least: Array
    greatest: Array

    @np.errstate(all="ignore")
    def check(self, q: Quantized, *, static: bool = False, rounding: str | None = None) -> None:
        """Raise `MismatchError` unless `q` is what the quantizer makes of some values in that range."""
        if q.shape != self.value.shape:
            raise MismatchError(f"the output has shape {list(q.shape)}, not {list(self.value.shape)}")
        if not static:
            self._check_scales(q, rounding)
        every_row = slice(0, len(as_rows(q.data)))
        least, greatest = (
            encode(end, q, static=static).rows(every_row, scaled=False) for end in (self.least, self.greatest)
        )
        _check_between("elements", q.rows(every_row, scaled=False), least, greatest)

    def _check_scales(self, q: Quantized, rounding: str | None) -> None:
        least, greatest = self.least.astype(np.float32), self.greatest.astype(np.float32)
        widest = np.where(abs(least) > abs(greatest), least, greatest)
        narrowest = np.clip(0, least, greatest)
        # A group of zeros has the scale 1, so the least scale is that of the least values that are not zero.
        nonzero = np.where(narrowest == 0, np.sign(widest) * np.finfo(np.float32).tiny, narrowest)
        ends = [
            quantize(x, q.format, rounding=rounding, global_scale=q.global_scale) for x in (widest, narrowest, nonzero)
        ]
        held, high, of_narrowest, low = (
            decode_scale(end.scale, q.format.scale).astype(np.float64) for end in (q, *ends)
        )
        may_overflow = np.isnan(high) & ~np.isnan(low)
        allowed = (held == of_narrowest) | (may_overflow & ~(held < low))
        _check_between("scales", np.where(allowed, low, held), low, np.where(may_overflow, low, high))
        if q.zero_point is not None and ends[0].zero_point is not None:
            center = np.where(may_overflow | (held != high) & allowed, q.zero_point, ends[0].zero_point).astype(float)
            slack = 1 + np.nan_to_num(high / low - 1) * (1 << 8 // q.format.per_byte)
            _check_between("zero points", q.zero_point, center - slack, center + slack)


def _check_between(name: str, held: Array, one_end: Array, other_end: Array) -> None:
    try:
        Expected((one_end + other_end) / 2, abs(other_end - one_end) / 2, np.inf).check(held)
    except MismatchError as error:
        raise MismatchError(f"among the {name}, {error}") from None


def _normalized(x: Array, kind: str, eps: float) -> Estimate:
    if kind not in ("rms", "layer"):
        raise ValueError(f"norm is {kind!r}; use 'rms' or 'layer'")
    centered = x - x.mean(-1, keepdims=True) if kind == "layer" else x
    deviation = np.sqrt((centered**2).mean(-1, keepdims=True) + eps)
    shift = _SUM_ERROR * abs(x).mean(-1, keepdims=True) / deviation if kind == "layer" else 0
    value = centered / deviation
    return Estimate(value, shift + (_SUM_ERROR + shift**2) * abs(value))


def _times(y: Estimate, factor: Array) -> Estimate:
    factor = factor.astype(np.float64)
    return Estimate(y.value * factor, (y.error + FLOAT32_ROUNDING * abs(y.value)) * abs(factor))


def rotated(y: Estimate, size: int) -> Estimate:
    """Each block of `size` columns through the normalized Sylvester Hadamard matrix."""
    if size < 1 or size & (size - 1) or y.value.shape[-1] % size:
        raise ValueError(f"hadamard is {size}; use a power of two that divides K = {y.value.shape[-1]}")
    xp, value = library(y.value), y.value / size**0.5
    for stage in range(size.bit_length() - 1):
        pairs = value.reshape(-1, 2, 1 << stage)
        value = xp.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1)
    errors = (y.error + _SUM_ERROR * abs(y.value)).reshape(-1, size)
    error = xp.zeros_like(errors) + errors.sum(-1)[:, None] / size**0.5
    return Estimate(value.reshape(y.value.shape), error.reshape(y.value.shape))


@np.errstate(all="ignore")
def prologue(
    x: Array,
    *,
    residual: Array | None = None,
    norm: str | None = None,
    eps: float = 1e-6,
    norm_weight: Array | None = None,
    norm_bias: Array | None = None,
    gate: Gate | None = None,
    multiplier: Array | None = None,
    hadamard: int | None = None,
) -> Fused:
    """Add the residual, normalize ("rms" or "layer") or gate, multiply, and rotate each block of `hadamard` columns."""
    if residual is not None:
        x = residual = rounded(x.astype(np.float32) + residual.astype(np.float32), x.dtype)
    y = Estimate(x.astype(np.float64), np.zeros(x.shape))
    if norm is not None and x.size:
        y = _normalized(y.value, norm, eps)
    if norm_weight is not None:
        y = _times(y, norm_weight)
    if norm_bias is not None:
        y = Estimate(y.value + norm_bias.astype(np.float64), y.error).rounded(np.float32)
    if gate is not None:
        y = y.gated(gate)
    if multiplier is not None:
        y = _times(y, multiplier)
    if hadamard is not None:
        y = rotated(y, hadamard)
    error = np.where(np.isfinite(y.value), y.error, 0)
    return Fused(
        rounded(y.value, x.dtype), residual, rounded(y.value - error, x.dtype), rounded(y.value + error, x.dtype)
    )
