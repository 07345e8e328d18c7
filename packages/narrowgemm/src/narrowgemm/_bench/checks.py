"""Operands to time, and the checks that guard a timing.

The numeric contract's bound is for the worst input, and on random data it is loose: under `fast_accum` it admits an
output of zeros. So a kernel of ours must also be exact on small integers, and a peer must be near in every row.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

import narrowgemm as ng
from narrowgemm_formats import ELEMENTS, Format
from narrowgemm_reference import MismatchError

from .._tensor.dtypes import STORAGE
from ..backend import pin

Operand = ng.QTensor | torch.Tensor

NEAR = 0.02  # ten times what rounding costs, and a fifth of what losing 128 terms of 14336 does

_ELEMENTS_AT_ONCE = 1 << 26
_E8M0_ONE = 127


def values_of(operand: Operand, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return ng.dequantize(operand, dtype) if isinstance(operand, ng.QTensor) else operand.to(dtype)


def gaussian(shape: Sequence[int], device: torch.device, seed: int) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(tuple(shape), dtype=torch.bfloat16, device=device, generator=generator)


def quantized(x: torch.Tensor, format: Format | str, **options: Any) -> ng.QTensor:
    """The emulator is slow, and here it need only run the kernel under test."""
    with nullcontext() if x.is_cuda else pin("reference.quantize"):
        return ng.quantize(x, format, **options)


def gaussian_operand(
    kind: Format | str | torch.dtype, shape: Sequence[int], device: torch.device, seed: int
) -> Operand:
    x = gaussian(shape, device, seed)
    return x.to(kind) if isinstance(kind, torch.dtype) else quantized(x, kind)


def exact_operand(kind: Format | str | torch.dtype, shape: Sequence[int], device: torch.device, seed: int) -> Operand:
    """Elements of -1, 0 and 1 under scales of 1 and 2. Every accumulator sums their products exactly, in any order."""
    generator = torch.Generator(device).manual_seed(seed)

    def drawn(low: int, high: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.randint(low, high + 1, tuple(shape), generator=generator, device=device, dtype=dtype)

    if isinstance(kind, torch.dtype):
        return drawn(-1, 1, shape, kind)
    format = Format.of(kind)
    minus, plus = ELEMENTS[format.element].encode([-1, 1]).tolist()
    signs = drawn(-1, 1, shape, torch.int8)
    codes = (signs < 0).to(torch.uint8) * minus + (signs > 0).to(torch.uint8) * plus
    data = codes[..., 0::2] | codes[..., 1::2] << 4 if format.per_byte == 2 else codes
    groups = format.scale_shape(shape)
    scale = drawn(0, 1, groups, torch.uint8) + (_E8M0_ONE if format.scale == "e8m0" else 1)
    return ng.QTensor.from_parts(
        data.view(STORAGE[format.element]),
        scale.to(STORAGE[format.scale]),
        format,
        zero_point=drawn(-1, 1, groups, torch.int8) if format.zero_point else None,
        global_scale=torch.full((1,), 0.5, device=device) if format.global_scale else None,
    )


def check_exact(y: torch.Tensor, a: Operand, w: Operand, bias: torch.Tensor | None = None) -> None:
    """For operands from `exact_operand`: every element must be the product, rounded once."""
    weight, rows = values_of(w, torch.float64).mT, max(1, _ELEMENTS_AT_ONCE * y.shape[-2] // y.numel())
    for values, found in zip(values_of(a).split(rows, -2), y.split(rows, -2), strict=True):
        expected = (values.double() @ weight + (0 if bias is None else bias.double())).to(y.dtype)
        if (wrong := found != expected).any():
            raise MismatchError(
                f"on small integers, at least {int(wrong.sum())} of {y.numel()} elements are wrong; "
                f"one is {float(found[wrong][0]):.9g} and should be {float(expected[wrong][0]):.9g}"
            )


def check_near(y: torch.Tensor, expected: torch.Tensor, tolerance: float = NEAR) -> None:
    """For random operands: each row's error must be within `tolerance` of its length, or of the mean length."""
    if y.shape != expected.shape:
        raise MismatchError(f"the output has shape {list(y.shape)}, not {list(expected.shape)}")
    expected = expected.float()
    error, length = (torch.linalg.vector_norm(rows, dim=-1) for rows in (y - expected, expected))
    length = length.clamp(min=length.mean())
    if (wrong := ~(error <= tolerance * length)).any():
        worst = float((error / length)[wrong].max())
        raise MismatchError(
            f"{int(wrong.sum())} of {wrong.numel()} rows are off by over {tolerance:.0%}, up to {worst:.1%}"
        )
