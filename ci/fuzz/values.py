"""Operands from a seed. They are drawn as codes, which is many times quicker than quantizing."""

from functools import cache

import numpy as np
import torch

import narrowgemm as ng
from harness.inputs import ties
from harness.usages import FLOATS
from narrowgemm._tensor.dtypes import STORAGE
from narrowgemm_formats import ELEMENTS, pack_nibbles

GEMM_VALUES = ("exact", "gaussian", "codes", "extreme")
GEMM_SPECIALS = (
    "zero row in a",
    "nan in a",
    "inf in a",
    "nan scale in a",
    "zero row in w",
    "nan in w",
    "nan scale in w",
)
QUANTIZER_VALUES = ("gaussian", "ties", "bits", "extreme")
QUANTIZER_SPECIALS = {"zeros": 0.0, "negative zeros": -0.0, "nan": np.nan, "inf": np.inf, "negative inf": -np.inf}

_FAR = 80  # as a power of two: operands and products stay normal in float32


def has_wide_range(kind):
    return (kind if kind in FLOATS else ng.Format.of(kind).scale) in ("bfloat16", "float32", "e8m0")


def _random_bytes(random, shape):
    return random.integers(256, size=shape, dtype=np.uint8)


@cache
def _byte_table(name, values):
    """256 bytes of data, for random bytes to pick from."""
    element, random = ELEMENTS[name], np.random.default_rng(0)
    count = 256 * 8 // element.bits
    if values == "exact":
        codes = element.encode(random.integers(-1, 2, count))
    elif values == "codes":
        every = np.arange(256, dtype=np.uint8)
        return every if element.bits == 4 else np.where(np.isfinite(element.values), every, 0)
    else:
        codes = element.encode(random.standard_normal(count) * element.largest / 3)
    return pack_nibbles(codes) if element.bits == 4 else codes


def random_scale(random, format, shape, exponent=0.0, exact=False):
    """1 or 2 if `exact`; else such that the largest element stands for about 2^(2 + exponent)."""
    shape = format.scale_shape(shape)
    exponent += 2 - np.log2(ELEMENTS[format.element].largest)
    exponents = random.integers(2, size=shape) if exact else exponent + random.uniform(-2, 2, shape)
    stored = np.rint(exponents) + 127 if format.scale == "e8m0" else np.exp2(exponents)
    return torch.from_numpy(stored.astype(np.float32)).to(STORAGE[format.scale])


def _somewhere(random, shape):
    """Each coordinate is the last one half of the time, since that is where masks act."""
    return tuple(size - 1 if random.integers(2) else int(random.integers(size)) for size in shape)


def _float_operand(random, kind, shape, values, exponent, special):
    if values == "exact":
        x = random.integers(-1, 2, shape, np.int8).astype(np.float32)
    else:
        x = random.standard_normal(shape, np.float32) * np.float32(2.0**exponent)
    if special and x.size:
        at = _somewhere(random, shape)
        x[at[:-1] if special == "zero row" else at] = {"zero row": 0, "inf": np.inf}.get(special, np.nan)
    return torch.from_numpy(x).to(getattr(torch, kind))


def gemm_operand(random, kind, shape, values, side=0, special=None):
    """A float tensor or a plain QTensor. Extreme values are huge on `side` 1 and tiny on side -1."""
    exponent = _FAR * side * (values == "extreme")
    if kind in FLOATS:
        return _float_operand(random, kind, shape, values, exponent, special)
    format = ng.Format.of(kind)
    data = _byte_table(format.element, values).take(_random_bytes(random, format.data_shape(shape)))
    scale = random_scale(random, format, shape, exponent, values == "exact")
    if special and data.size:
        at, element = _somewhere(random, data.shape), ELEMENTS[format.element]
        if special == "nan scale":
            scale[_somewhere(random, scale.shape)] = 255 if format.scale == "e8m0" else np.nan
        elif special == "zero row":
            data[at[:-1]] = 0
        else:
            data[at] = 0x7C if (special, element.name) == ("inf", "e5m2") else element.nan_code
    reach = 1 if values == "exact" else int(ELEMENTS[format.element].largest)
    zero_point = random.integers(-reach - (reach > 1), reach + 1, scale.shape, np.int8) if format.zero_point else None
    return ng.QTensor(
        torch.from_numpy(data).view(STORAGE[format.element]),
        scale,
        format,
        zero_point=None if zero_point is None else torch.from_numpy(zero_point),
        global_scale=torch.tensor([0.5 if values == "exact" else 0.37]) if format.global_scale else None,
    )


def quantizer_input(random, kind, shape, format, values, special):
    dtype = getattr(torch, kind)
    if values == "bits":
        x = torch.from_numpy(_random_bytes(random, (np.prod(shape) + 1) * dtype.itemsize)).view(dtype)
        return x[1:].view(shape).nan_to_num(0.0)
    if values == "ties":
        x = random.choice(ties(format.element).numpy(), shape)
        x[..., ::16] = ELEMENTS[format.element].largest
    else:
        x = random.standard_normal(shape, np.float32)
    least, greatest = (-8, 0) if values != "extreme" else (-26, 13) if kind == "float16" else (-145, 125)
    x *= np.exp2(random.integers(least, greatest + 1, (*shape[:-1], 1))).astype(np.float32)
    if special and x.size:
        at, value = _somewhere(random, shape), QUANTIZER_SPECIALS[special]
        x[(*at[:-1], slice(at[-1] // 128 * 128, None)) if value == 0 else at] = value
    return torch.from_numpy(x).to(dtype)
