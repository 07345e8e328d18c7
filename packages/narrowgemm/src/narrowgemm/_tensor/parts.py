"""Checks of the parts that only some quantized tensors have."""

from collections.abc import Sequence

import torch

from narrowgemm_formats import Format

from .dtypes import FLOATS, check_device, check_tensor

LARGEST_HADAMARD = 256


def _check_presence(name: str, part: torch.Tensor | None, wanted: bool, format: Format) -> None:
    if wanted and part is None:
        raise ValueError(f"{format} has a {name}, but none was given; pass {name}=")
    if part is not None and not wanted:
        raise ValueError(f"{name} was given, but {format} has none; leave it out, or use a format that has one")


def checked_zero_point(
    zero_point: torch.Tensor | None, groups: tuple[int, ...], format: Format, shape: Sequence[int], device: torch.device
) -> torch.Tensor | None:
    """In the shape of the plain scales, which is `groups`."""
    _check_presence("zero_point", zero_point, format.zero_point, format)
    if zero_point is None:
        return None
    check_tensor("zero_point", zero_point, (torch.int8,))
    check_device("zero_point", zero_point, "data", device)
    try:
        fits = format.plain_scale_shape(zero_point.shape, shape) == groups
    except ValueError:
        fits = False
    if not fits:
        raise ValueError(f"zero_point has shape {list(zero_point.shape)}; use that of the scales, {list(groups)}")
    return zero_point.view(groups)


def checked_global_scale(
    global_scale: torch.Tensor | None, format: Format, shape: Sequence[int], device: torch.device
) -> torch.Tensor | None:
    """[1], or [..., 1, 1] with one for each matrix, or [..., rows, 1]."""
    _check_presence("global_scale", global_scale, format.global_scale, format)
    if global_scale is None:
        return None
    check_tensor("global_scale", global_scale, (torch.float32,))
    check_device("global_scale", global_scale, "data", device)
    given, per_matrix, per_row = tuple(global_scale.shape), (*shape[:-2], 1, 1), (*shape[:-1], 1)
    if given in ((), (1,), (1, 1)):
        return global_scale.detach().view(1)
    if given in (per_matrix, per_row, per_row[:-1]):
        return global_scale.detach().view(per_matrix if given == per_matrix else per_row)
    raise ValueError(f"global_scale has shape {list(given)}; use [1], {list(per_matrix)} or {list(per_row)}")


def check_transforms(multiplier: torch.Tensor | None, hadamard: int | None, k: int, device: torch.device) -> None:
    if multiplier is not None:
        check_tensor("multiplier", multiplier, FLOATS)
        check_device("multiplier", multiplier, "the values", device)
        if tuple(multiplier.shape) != (k,):
            raise ValueError(f"multiplier has shape {list(multiplier.shape)}; use [{k}], one for each column")
    if hadamard is not None:
        if type(hadamard) is not int or hadamard < 2 or hadamard & (hadamard - 1) or hadamard > LARGEST_HADAMARD:
            raise ValueError(f"hadamard is {hadamard!r}; use a power of two from 2 to {LARGEST_HADAMARD}")
        if k % hadamard:
            raise ValueError(f"hadamard is {hadamard}, which does not divide K = {k}; use a block that does")
