"""Hashable descriptions of a call's tensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from narrowgemm_formats import Format

from .._dispatch.registry import find_layout
from .._tensor.dtypes import STORAGE

ALIGNMENT = 16  # bytes: the widest load, and what TMA and TDM need of an address


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, span = [], 1
    for size in reversed(shape):
        strides.append(span)
        span *= max(size, 1)
    return tuple(reversed(strides))


def _broadcast_strides(shape: Sequence[int], strides: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple([0 if shape[axis] == 1 and axis in axes else stride for axis, stride in enumerate(strides)])


class View(NamedTuple):
    """Where a tensor's elements lie. Strides count elements; `aligned` is about the first one's address."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True

    @staticmethod
    def of(tensor: torch.Tensor, broadcast: Sequence[int] = (0,)) -> "View":
        """Those of the `broadcast` axes that have one entry get stride 0."""
        shape = tuple(tensor.shape)
        strides = _broadcast_strides(shape, tensor.stride(), broadcast)
        return View(tensor.dtype, shape, strides, tensor.data_ptr() % ALIGNMENT == 0)

    @staticmethod
    def dense(dtype: torch.dtype, shape: Sequence[int], broadcast: Sequence[int] = (0,)) -> "View":
        """A freshly allocated tensor."""
        return View(dtype, tuple(shape), _broadcast_strides(shape, dense_strides(shape), broadcast))

    @property
    def span_bytes(self) -> int:
        """From the first element to the end of the last."""
        if math.prod(self.shape) == 0:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    @property
    def rows_aligned(self) -> bool:
        """Whether every row is contiguous and starts on a 16-byte boundary."""
        step = math.gcd(*self.strides[:-1]) * self.dtype.itemsize
        return self.aligned and self.strides[-1] == 1 and step % ALIGNMENT == 0


def scale_broadcast(format: Format) -> tuple[int, ...]:
    """The axes of [batch, rows, groups] along which one scale of this format may serve every element."""
    return (0, *(axis for axis, size in enumerate(format.block, start=1) if size is None))


class Operand(NamedTuple):
    """A batch of matrices, as stored. Unquantized activations have `data` alone.

    `data` is [batch, rows, bytes or floats]. `scale` and `zero_point` are [batch, rows, groups], and `global_scale` is
    [batch, rows, 1]. The parts of operand "w" are the tensors "w", "w_scale", "w_zero_point" and "w_global_scale".
    """

    data: View
    scale: View | None = None
    format: Format | None = None
    layout: str = "plain"
    zero_point: View | None = None
    global_scale: View | None = None

    @property
    def element(self) -> str:
        """A format's element type, or "bfloat16", "float16" or "float32"."""
        return self.format.element if self.format else str(self.data.dtype).removeprefix("torch.")

    @property
    def parts(self) -> dict[str, View]:
        return {name: view for name, view in zip(self._fields, self, strict=True) if isinstance(view, View)}


def dense_operand(format: Format, shape: Sequence[int], layout: str = "plain") -> Operand:
    """A freshly allocated quantized tensor of logical shape [batch, rows, k]."""
    data, scale = find_layout(layout).stored_shapes(format, shape)
    groups, broadcast = (1, 1, 1) if format.per_tensor else format.scale_shape(shape), scale_broadcast(format)
    return Operand(
        data=View.dense(STORAGE[format.element], data),
        scale=View.dense(STORAGE[format.scale], scale or groups, broadcast),
        format=format,
        layout=layout,
        zero_point=View.dense(torch.int8, groups, broadcast) if format.zero_point else None,
        global_scale=View.dense(torch.float32, (1, 1, 1), (0, 1, 2)) if format.global_scale else None,
    )
