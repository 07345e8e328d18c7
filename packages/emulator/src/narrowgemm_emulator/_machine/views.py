"""Which bytes of host memory belong to a strided tensor."""

import ctypes
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .arrays import Array


class View:
    """A tensor's bytes: runs of `run` contiguous bytes, repeated along `axes` of (stride, count), widest first.

    `pointer` is the first element's address and `start` the lowest one. `owner` keeps the memory alive.
    """

    def __init__(
        self, pointer: int, item: int, shape: Sequence[int], strides: Sequence[int], owner: Any, writable: bool = True
    ) -> None:
        self.pointer, self.shape, self.owner, self.writable = pointer, tuple(shape), owner, writable
        moving = [(stride, count) for stride, count in zip(strides, shape, strict=True) if count > 1 and stride]
        self.start = pointer + sum(stride * (count - 1) for stride, count in moving if stride < 0)
        self.run = self.size = item
        self.axes: list[tuple[int, int]] = []
        self._interleaved = False
        for stride, count in sorted((abs(stride), count) for stride, count in moving):
            if not self.axes and stride <= self.run:
                self.run += stride * (count - 1)
            else:
                self._interleaved |= stride < self.size
                self.axes.insert(0, (stride, count))
            self.size += stride * (count - 1)
        if 0 in self.shape:
            self.run, self.size, self.axes = 0, 0, []

    @cached_property
    def memory(self) -> Array:
        return np.frombuffer(memoryview((ctypes.c_uint8 * self.size).from_address(self.start)), np.uint8)

    def overlaps(self, other: "View") -> bool:
        return max(self.start, other.start) < min(self.start + self.size, other.start + other.size)

    def holds(self, offsets: Array, size: int) -> Array:
        """Whether all of the `size` bytes at each offset from `start` belong to the tensor."""
        inside = self._in_one_run(offsets, size)
        if self.axes and size > 1 and not inside.all():
            inside[~inside] = self.holds_bytes(offsets[~inside], size).all(axis=1)
        return inside

    def holds_bytes(self, offsets: Array, size: int) -> Array:
        return self._in_one_run(offsets[:, None] + np.arange(size), 1)

    def _in_one_run(self, offsets: Array, size: int) -> Array:
        inside: Array = (offsets >= 0) & (offsets <= self.size - size)
        if not self.axes:
            return inside
        if self._interleaved:
            starts = self._run_starts
            return inside & (offsets - starts[np.searchsorted(starts, offsets, "right") - 1] <= self.run - size)
        for stride, count in self.axes:
            index, offsets = np.divmod(offsets, stride)
            inside &= index < count
        return inside & (offsets <= self.run - size)

    @cached_property
    def _run_starts(self) -> Array:
        starts: Array = np.zeros(1, np.int64)
        for stride, count in self.axes:
            starts = np.unique(starts[:, None] + stride * np.arange(count))
        return starts


def view_of(tensor: Any) -> View:
    if isinstance(tensor, np.ndarray):
        return View(tensor.ctypes.data, tensor.itemsize, tensor.shape, tensor.strides, tensor, tensor.flags.writeable)
    if not hasattr(tensor, "untyped_storage"):
        raise TypeError(f"got a {type(tensor).__name__}; the emulator takes torch tensors and numpy arrays")
    if tensor.device.type != "cpu":
        raise ValueError(f"a tensor is on {tensor.device}; the emulator takes CPU tensors")
    item, storage = tensor.element_size(), tensor.untyped_storage()
    pointer = storage.data_ptr() + tensor.storage_offset() * item
    return View(pointer, item, tensor.shape, [stride * item for stride in tensor.stride()], storage)
