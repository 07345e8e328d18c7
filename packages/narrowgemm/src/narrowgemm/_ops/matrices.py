"""Kernels see every tensor as one batch of matrices; this folds callers' shapes into that."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch

from .._tensor.qtensor import QTensor
from ..backend.operands import Operand, View, scale_broadcast

Value = TypeVar("Value", QTensor, torch.Tensor)


def rows_are_independent(value: QTensor | torch.Tensor) -> bool:
    """Whether its matrices can be stacked into one tall matrix."""
    if not isinstance(value, QTensor):
        return True
    shared_scale = value.format.per_tensor and value.scale.ndim == 1
    return value.layout == "plain" and (value.format.block[0] == 1 or shared_scale)


def fold(tensor: torch.Tensor, leading: Sequence[int] | None) -> torch.Tensor:
    """[batch, rows, columns], copied only if no strides can express that.

    The batch is `leading` flattened, or 1 if one matrix serves all. None stacks the matrices instead.
    """
    if leading is None or tensor.ndim < 2:
        return tensor.reshape(1, math.prod(tensor.shape[:-1]), tensor.shape[-1])
    if math.prod(tensor.shape[:-2]) == 1:
        return tensor.reshape(1, *tensor.shape[-2:])
    return tensor.expand(*leading, -1, -1).reshape(math.prod(leading), *tensor.shape[-2:])


def as_matrices(value: Value, leading: Sequence[int] | None) -> Value:
    if not isinstance(value, QTensor):
        return fold(value, leading)
    data = fold(value.data, leading)
    shape = None if value.layout == "plain" else (len(data), *value.shape[-2:])
    return QTensor(data, fold(value.scale, leading), value.format, value.layout, shape)


def describe(matrices: QTensor | torch.Tensor) -> Operand:
    if not isinstance(matrices, QTensor):
        return Operand(View.of(matrices))
    scale = View.of(matrices.scale, scale_broadcast(matrices.format))
    return Operand(View.of(matrices.data), scale, matrices.format, matrices.layout)
