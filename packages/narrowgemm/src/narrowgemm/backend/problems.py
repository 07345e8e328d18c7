"""Hashable descriptions of a call: all that choosing and planning a kernel may depend on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from narrowgemm_formats import Format

ALIGNMENT = 16  # bytes: the widest load, and what TMA and TDM need of an address


class View(NamedTuple):
    """Where a tensor's elements lie. Strides count elements; `aligned` is about the first one's address."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True

    @staticmethod
    def of(tensor: torch.Tensor, broadcast: Sequence[int] = (0,)) -> "View":
        """Those of the `broadcast` axes that have one entry get stride 0."""
        sizes = enumerate(zip(tensor.shape, tensor.stride(), strict=True))
        strides = tuple(0 if size == 1 and axis in broadcast else stride for axis, (size, stride) in sizes)
        return View(tensor.dtype, tuple(tensor.shape), strides, tensor.data_ptr() % ALIGNMENT == 0)

    @staticmethod
    def dense(dtype: torch.dtype, shape: Sequence[int], broadcast: Sequence[int] = (0,)) -> "View":
        """A freshly allocated tensor."""
        return View.of(torch.empty(tuple(shape), dtype=dtype, device="meta"), broadcast)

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
        steps = [stride * self.dtype.itemsize for stride in self.strides[:-1]]
        return self.aligned and self.strides[-1] == 1 and all(step % ALIGNMENT == 0 for step in steps)


def scale_broadcast(format: Format) -> tuple[int, ...]:
    """The axes of [batch, rows, groups] along which one scale of this format may serve every element."""
    return (0, *(axis for axis, size in enumerate(format.block, start=1) if size is None))


class Operand(NamedTuple):
    """`data` is [batch, rows, bytes or floats] and `scale` is [batch, rows, groups], as stored.

    Unquantized activations have no scale and no format.
    """

    data: View
    scale: View | None = None
    format: Format | None = None
    layout: str = "plain"

    @property
    def element(self) -> str:
        """A format's element type, or "bfloat16", "float16" or "float32"."""
        return self.format.element if self.format else str(self.data.dtype).removeprefix("torch.")


@dataclass(frozen=True)
class GemmProblem:
    """`out[b] = activation(a[b] @ w[b].T + bias[b])`, with no size zero. `k` counts elements.

    Its tensors are named "a", "a_scale", "w", "w_scale", "bias" ([batch, n]) and "out" ([batch, m, n]).
    """

    target: str | None
    processors: int
    batch: int
    m: int
    n: int
    k: int
    a: Operand
    w: Operand
    out: View
    bias: View | None = None
    activation: str | None = None
    fast_accum: bool = False
    batch_invariant: bool = False


@dataclass(frozen=True)
class QuantizeProblem:
    """`x` is [batch, rows, k], with no size zero. A static problem reads `out.scale` instead of writing it.

    Its tensors are named "x", "data" and "scale".
    """

    target: str | None
    processors: int
    x: View
    format: Format
    out: Operand
    rounding: str | None = None
    static: bool = False


Problem = GemmProblem | QuantizeProblem
