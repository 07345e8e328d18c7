"""AITER's bare tensors as QTensors, and its arguments that have no counterpart here."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._tensor.dtypes import check_tensor
from ..._tensor.qtensor import QTensor

FAMILIES = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "bf8"}


def only(name: str, value: object, *allowed: object) -> None:
    if isinstance(value, Tensor) or value not in allowed:
        shown = "a tensor" if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"{name} is {shown}, which narrowgemm cannot honour; use {' or '.join(map(repr, allowed))}")


def family(name: str, dtype: torch.dtype) -> str:
    """The first word of the formats that hold this type."""
    if dtype not in FAMILIES:
        hint = " (narrowgemm_formats.from_fnuz converts fnuz data)" if "fnuz" in str(dtype) else ""
        raise TypeError(f"{name} is {dtype}; use torch.int8, torch.float8_e4m3fn or torch.float8_e5m2{hint}")
    return FAMILIES[dtype]


def matrix(name: str, value: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; use a tensor")
    if value.ndim != 2:
        raise ValueError(f"{name} has shape {list(value.shape)}; use a matrix")
    return value


def unshuffled(name: str, weight: Tensor, instead: str) -> Tensor:
    if getattr(matrix(name, weight), "is_shuffled", False):
        raise ValueError(f"{name} is from shuffle_weight, but this call takes a plain weight; use {instead}")
    return weight


def wrapped(
    name: str, data: Tensor, scale: Tensor, format: str, layout: str = "plain", shape: Sequence[int] | None = None
) -> QTensor:
    try:
        return QTensor.from_parts(data, scale, format, layout=layout, shape=shape)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def row_scaled(name: str, data: Tensor, scale: Tensor, layout: str = "plain", shape: Sequence[int] = ()) -> QTensor:
    """8-bit data under one scale, or under one for each row as [R], [R, 1] or [1, R]."""
    check_tensor(f"the scale of {name}", scale, (torch.float32,))
    kind, logical = family(name, getattr(data, "dtype", None)), shape or data.shape  # type: ignore[arg-type]
    if scale.numel() == 1 and logical[0] != 1:
        return wrapped(name, data, scale.view(1), f"{kind}_tensor", layout, logical)
    rows = scale.T if scale.shape == (1, logical[0]) else scale.view(1, 1) if scale.numel() == 1 else scale
    return wrapped(name, data, rows, f"{kind}_row", layout, logical)
