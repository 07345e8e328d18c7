"""Stochastic rounding, for a weight that is its own dequantized values plus a small change, such as a merged adapter.

Those values lie close to the format's grid, so rounding to nearest would take the change away again.
"""

from dataclasses import replace

import numpy as np
import torch

from narrowgemm_formats import ELEMENTS

from .._tensor.dequantize import decode, element_values, scale_values
from .._tensor.qtensor import QTensor


def _grid(element: str, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The finite values of an element type in rising order, and their codes."""
    values, codes = np.unique(ELEMENTS[element].values, return_index=True)
    finite = np.isfinite(values)
    return torch.from_numpy(values[finite]).to(device), torch.from_numpy(codes[finite]).to(device, torch.uint8)


def _crowd_the_grid(distances: torch.Tensor, steps: torch.Tensor) -> bool:
    """Whether values are nearer to their codes than those that were never quantized, beyond what chance explains.

    The distances of those are uniform up to half a step, for which `excess` has a mean of zero.
    """
    excess = distances * (steps - 3 * distances)
    return bool(excess.sum() > torch.maximum(4 * excess.square().sum().sqrt(), 0.1 * distances.square().sum()))


def rounded_stochastically(nearest: QTensor, values: torch.Tensor) -> QTensor:
    """`values` under the scales of `nearest`, which is their plain quantization, with each element right on average.

    Values that do not crowd the grid are rounded to nearest without bias, so for those it returns `nearest`. The
    random numbers are the same in every call, so that taking a change away again undoes most of its moves.
    """
    (grid, codes), rounded = _grid(nearest.format.element, values.device), decode(nearest, torch.float32)
    elements, residuals = element_values(nearest), ((values - rounded) / scale_values(nearest)).nan_to_num()
    places = torch.bucketize(elements, grid, out_int32=True)
    others = (places + residuals.sign().int()).clamp(0, len(grid) - 1)
    steps = (grid[others] - elements).abs()
    distances = torch.minimum(residuals.abs(), steps)  # a value that saturates has no other code
    # Any weight may have many values near zero, and its scales bring others near the largest element.
    telling = (rounded != 0) & (elements.abs() < ELEMENTS[nearest.format.element].largest)
    if not _crowd_the_grid(distances * telling, steps):
        return nearest
    random = torch.Generator(values.device).manual_seed(0)
    draws = torch.rand(values.shape, generator=random, dtype=torch.float32, device=values.device)
    data = codes[torch.where(draws * steps < distances, others, places)]
    data = data[..., 0::2] | data[..., 1::2] << 4 if nearest.format.per_byte == 2 else data
    return replace(nearest, data=data.view(nearest.data.dtype))
