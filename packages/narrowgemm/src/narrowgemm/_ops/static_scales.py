"""The scales that a quantizer reads in place of finding them."""

import math
from collections.abc import Sequence

import torch

from narrowgemm_formats import ELEMENTS, Format

from .._tensor.dtypes import as_stored, check_device
from .._tensor.parts import checked_global_scale
from .._tensor.transforms import transformed
from .library import is_traced

_FLOAT32 = torch.finfo(torch.float32)
_LARGEST_SUBNORMAL = _FLOAT32.tiny * (1 - _FLOAT32.eps)


def _of_number(name: str, number: float, device: torch.device) -> torch.Tensor:
    if not _FLOAT32.tiny <= number <= _FLOAT32.max:
        raise ValueError(f"{name} is {number}; use a positive, normal float32")
    return torch.full((1,), number, dtype=torch.float32, device=device)


def _own_copy(name: str, scale: torch.Tensor) -> torch.Tensor:
    """The caller may go on to change theirs. A GPU's values cannot be read here, so there a bad one becomes NaN."""
    if not scale.is_floating_point():
        return scale.clone()
    if scale.device.type == "cpu" and not is_traced(scale):
        bad = scale.float()[(scale.float() < _FLOAT32.tiny) | scale.float().isinf()]
        if len(bad):
            raise ValueError(f"{name} holds {float(bad[0])}; use positive, normal float32 values")
    return torch.nn.functional.threshold(scale.float(), _LARGEST_SUBNORMAL, math.nan).to(scale.dtype)


def static_scale(
    scale: torch.Tensor | float, format: Format, shape: Sequence[int], device: torch.device
) -> torch.Tensor:
    if format.zero_point:
        raise ValueError(f"scale was given, but {format} finds its scales with its zero points; leave it out")
    if isinstance(scale, int | float) and format.per_tensor and format.scale == "float32":
        return _of_number("scale", scale, device)
    stored = as_stored("scale", scale, format.scale, format)  # type: ignore[arg-type]
    check_device("scale", stored, "x", device)
    return _own_copy("scale", stored.view(format.plain_scale_shape(stored.shape, shape)))


def static_global_scale(
    scale: torch.Tensor | float, format: Format, shape: Sequence[int], device: torch.device
) -> torch.Tensor:
    tensor = _of_number("global_scale", scale, device) if isinstance(scale, int | float) else scale
    checked = checked_global_scale(tensor, format, shape, device)
    assert checked is not None
    return _own_copy("global_scale", checked) if tensor is scale else checked


def dynamic_global_scale(
    x: torch.Tensor, format: Format, multiplier: torch.Tensor | None, hadamard: int | None
) -> torch.Tensor:
    """For each matrix, the one under which its largest finite magnitude takes the largest scale and element."""
    shape = (*x.shape[:-2], 1, 1) if x.ndim > 2 else (1,)
    if x.numel() == 0:
        return x.new_ones(shape, dtype=torch.float32)
    magnitudes = transformed(x, multiplier, hadamard).detach().abs().nan_to_num(0, 0)
    largest = magnitudes.amax((-2, -1) if x.ndim > 1 else -1).float().reshape(shape)
    # A tensor, because a GPU divides by a number through its reciprocal.
    span = torch.full_like(largest, ELEMENTS[format.element].largest * ELEMENTS[format.scale].largest)
    return torch.where(largest == 0, 1.0, (largest / span).clamp(min=_FLOAT32.tiny))
