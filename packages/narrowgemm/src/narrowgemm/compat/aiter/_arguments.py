"""AITER's bare tensors as QTensors, and its arguments that have no counterpart here."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm import Format, QTensor, gemm

from ..._tensor.dtypes import check_tensor
from ._orders import PLAIN, TILES, check_order

Dtype = torch.dtype | None

FAMILIES = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "bf8"}


def only(name: str, value: object, *allowed: object) -> None:
    if isinstance(value, Tensor) or value not in allowed:
        shown = "a tensor" if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"{name} is {shown}, which narrowgemm cannot honour; use {' or '.join(map(repr, allowed))}")


def no_tuning(config: object, skip_reduce: object = False, backend: object = None, kernel_type: object = None) -> None:
    """`backend` and `kernel_type` choose among AITER's kernels for one result, so they change nothing here."""
    only("config", config, None)
    only("skip_reduce", skip_reduce, False, None)
    only("backend", backend, None, "triton", "gluon")
    only("kernel_type", kernel_type, None, "bandwidth_bound", "compute_bound")


def family(name: str, dtype: torch.dtype) -> str:
    """The first word of the formats that hold this type."""
    if dtype not in FAMILIES:
        hint = " (narrowgemm_formats.from_fnuz converts fnuz data)" if "fnuz" in str(dtype) else ""
        raise TypeError(f"{name} is {dtype}; use torch.int8, torch.float8_e4m3fn or torch.float8_e5m2{hint}")
    return FAMILIES[dtype]


def tensor(name: str, value: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; use a tensor")
    return value


def matrix(name: str, value: Tensor) -> Tensor:
    if tensor(name, value).ndim != 2:
        raise ValueError(f"{name} has shape {list(value.shape)}; use a matrix")
    return value


def plain(name: str, value: Tensor) -> Tensor:
    check_order(name, tensor(name, value), PLAIN)
    return value


def tiled_rows(name: str, weight: Tensor, row_bytes: int) -> int:
    """N, for a shuffled weight that is viewed as `[N, B]` or as `[N / 16, 16 B]`."""
    rows, columns = matrix(name, weight).shape
    check_order(name, weight, TILES[16, 16], of_weight=True)
    if row_bytes % 16 or not (columns == 16 * row_bytes or (columns == row_bytes and rows % 16 == 0)):
        raise ValueError(
            f"{name} has shape {[rows, columns]}; use a shuffled [N, {row_bytes}] or [N / 16, {16 * row_bytes}], "
            "with N and the bytes in a row multiples of 16"
        )
    return rows if columns == row_bytes else 16 * rows


def wrapped(
    name: str,
    data: Tensor,
    scale: Tensor,
    format: Format | str,
    layout: str = "plain",
    shape: Sequence[int] | None = None,
) -> QTensor:
    try:
        return QTensor.from_parts(data, scale, format, layout=layout, shape=shape)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def row_scaled(name: str, data: Tensor, scale: Tensor, layout: str = "plain", shape: Sequence[int] = ()) -> QTensor:
    """8-bit data under one scale, or under one for each row as [R], [R, 1] or [1, R]."""
    check_tensor(f"the scale of {name}", scale, (torch.float32,))
    kind, logical = family(name, tensor(name, data).dtype), shape or data.shape
    if scale.numel() == 1 and logical[0] != 1:
        return wrapped(name, data, scale.view(1), f"{kind}_tensor", layout, logical)
    rows = scale.T if scale.shape == (1, logical[0]) else scale.view(1, 1) if scale.numel() == 1 else scale
    return wrapped(name, data, rows, f"{kind}_row", layout, logical)


def multiply(
    a: QTensor, w: QTensor, bias: Tensor | None, dtype: Dtype, y: Tensor | None, activation: str | None = None
) -> Tensor:
    """`dtype` defaults to the type of `y` if that is given, and else to bf16."""
    if isinstance(bias, Tensor) and bias.shape == (1, w.shape[0]):
        bias = bias[0]
    if (dtype or getattr(y, "dtype", None)) != torch.int32:
        return gemm(a, w, bias=bias, activation=activation, out_dtype=dtype, out=y)
    if (a.format.element, w.format.element) != ("int8", "int8"):
        raise TypeError("dtype is torch.int32, which needs two int8 operands; use a float type")
    truncated = gemm(a, w, bias=bias, out_dtype=torch.float32).to(torch.int32)  # scaled, unlike gemm's raw int32
    if y is not None and (y.dtype, y.shape) != (torch.int32, truncated.shape):
        raise ValueError(f"y is {y.dtype} {list(y.shape)}; use torch.int32 {list(truncated.shape)}")
    return truncated if y is None else y.copy_(truncated)
