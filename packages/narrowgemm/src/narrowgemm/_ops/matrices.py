"""Kernels see every tensor as one batch of matrices; this folds callers' shapes into that."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch

from .._tensor.qtensor import QTensor
from ..backend.operands import ALIGNMENT, Operand, View, dense_strides, scale_broadcast


class NeedsCopyError(Exception):
    """No strides make one axis of a tensor's leading dimensions."""


def rows_are_independent(value: QTensor | torch.Tensor) -> bool:
    """Whether its matrices can be stacked into one tall matrix."""
    if not isinstance(value, QTensor):
        return True
    shared_scale = value.format.per_tensor and value.scale.ndim == 1
    global_scale = value.global_scale
    by_matrix = global_scale is not None and global_scale.ndim > 1 and global_scale.shape[-2] != value.shape[-2]
    return value.layout == "plain" and (value.format.block[0] == 1 or shared_scale) and not by_matrix


def _merged_stride(sizes: Sequence[int], strides: Sequence[int], otherwise: int) -> int:
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size != 1]
    if any(outer != size * stride for (_, outer), (size, stride) in pairwise(axes)):
        raise NeedsCopyError
    return axes[-1][1] if axes else otherwise


def fold(tensor: torch.Tensor, leading: Sequence[int] | None, broadcast: Sequence[int] = (0,)) -> View:
    """The tensor as [batch, rows, columns]. Those of the `broadcast` axes that have one entry get stride 0.

    The batch is `leading` flattened, or 1 if one matrix serves all. None stacks the matrices instead.
    """
    shape, strides = tuple(tensor.shape), tensor.stride()
    if tensor.is_contiguous():  # which allows any stride on an axis of one entry
        strides = dense_strides(shape)
    if leading is None or len(shape) < 2:
        pitch = _merged_stride(shape[:-1], strides[:-1], strides[-2] if len(shape) > 1 else shape[-1] * strides[-1])
        shape, strides = (1, math.prod(shape[:-1]), shape[-1]), (0, pitch, strides[-1])
    elif math.prod(shape[:-2]) == 1:
        shape, strides = (1, *shape[-2:]), (0, *strides[-2:])
    else:
        own = [0 if size == 1 else stride for size, stride in zip(shape[:-2], strides, strict=False)]
        between = _merged_stride(leading, [0] * (len(leading) - len(own)) + own, 0)
        shape, strides = (math.prod(leading), *shape[-2:]), (between, *strides[-2:])
    strides = tuple([0 if shape[axis] == 1 and axis in broadcast else strides[axis] for axis in range(3)])
    return View(tensor.dtype, shape, strides, tensor.data_ptr() % ALIGNMENT == 0)


def fold_operand(value: QTensor | torch.Tensor, leading: Sequence[int] | None) -> Operand:
    if not isinstance(value, QTensor):
        return Operand(fold(value, leading))
    shared = scale_broadcast(value.format)
    return Operand(
        data=fold(value.data, leading),
        scale=fold(value.scale, leading, shared),
        format=value.format,
        layout=value.layout,
        zero_point=None if value.zero_point is None else fold(value.zero_point, leading, shared),
        global_scale=None if value.global_scale is None else fold(value.global_scale, leading, (0, 1, 2)),
    )


def fold_bias(bias: torch.Tensor | None, leading: Sequence[int]) -> View | None:
    """[batch, n]."""
    if bias is None:
        return None
    view = fold(bias.detach().unsqueeze(-2), leading)
    return view._replace(shape=view.shape[::2], strides=view.strides[::2])


def foldable(tensor: torch.Tensor, leading: Sequence[int]) -> torch.Tensor:
    """The tensor, or where `fold` needs one a dense copy, with its matrices broadcast to `leading`."""
    try:
        fold(tensor, leading)
        fold(tensor, None)
    except NeedsCopyError:
        return (tensor.expand(*leading, -1, -1) if math.prod(tensor.shape[:-2]) > 1 else tensor).contiguous()
    return tensor


def operand_tensors(kernel_name: str, name: str, operand: Operand) -> dict[str, str]:
    """A kernel's name for each of an operand's parts, and the program's."""
    suffixes = ["" if part == "data" else f"_{part}" for part in operand.parts]
    return {kernel_name + suffix: name + suffix for suffix in suffixes}
