"""The multiplier and the Hadamard rotation in torch's own operations, for work that is done once."""

import torch


def rotated(values: torch.Tensor, hadamard: int) -> torch.Tensor:
    """Each block of `hadamard` columns times the normalized Sylvester matrix, which is its own inverse.

    It is a butterfly of sums, since a matrix product may be taken in TF32.
    """
    shape, half = values.shape, 1
    while half < hadamard:
        low, high = values.reshape(*shape[:-1], shape[-1] // (2 * half), 2, half).unbind(-2)
        values, half = torch.stack([low + high, low - high], dim=-2), 2 * half
    normalized: torch.Tensor = values.reshape(shape) * hadamard**-0.5
    return normalized


def transformed(x: torch.Tensor, multiplier: torch.Tensor | None, hadamard: int | None) -> torch.Tensor:
    """What `quantize` encodes, given these two options alone."""
    if multiplier is None and hadamard is None:
        return x
    values = x.float() if multiplier is None else x.float() * multiplier.float()
    return (values if hadamard is None else rotated(values, hadamard)).to(x.dtype)
