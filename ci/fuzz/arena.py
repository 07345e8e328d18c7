"""All of a call's tensors in one buffer of poison, which takes one copy to reach a GPU and one to come back."""

import math
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple
from unittest import mock

import torch

from harness.operands import POISON
from narrowgemm._dispatch import torch_internals

MARGIN = 4096
OUTPUT_ARRANGEMENTS = ("dense", "padded", "odd", "shifted", "transposed", "stepped")
INPUT_ARRANGEMENTS = (*OUTPUT_ARRANGEMENTS, "broadcast")

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _padded(count):
    return count + -count % 16 + 16


def _strides(shape, arrangement):
    """Triton compiles anew for a stride of 1 or a multiple of 16, so only dense strides change class with the sizes."""
    if arrangement == "dense":
        return torch.empty(shape, device="meta").stride()
    if len(shape) == 1:
        return ({"stepped": 2, "odd": 3, "transposed": 16, "broadcast": 0}.get(arrangement, 1),)
    rows, columns = shape[-2:]
    row, column = {
        "padded": (_padded(columns), 1),
        "shifted": (_padded(columns), 1),
        "odd": (columns + 2 | 1, 1),
        "transposed": (1, _padded(rows)),
        "stepped": (_padded(2 * columns), 2),
        "broadcast": (0, 1),
    }[arrangement]
    whole_rows = row * (rows + 1) if arrangement == "padded" else _padded(rows * row + columns * column)
    return (whole_rows, row, column)[-len(shape) :]


def _bits(tensor):
    return tensor.view(_BITS[tensor.element_size()])


class Slot(NamedTuple):
    dtype: torch.dtype
    shape: tuple
    strides: tuple
    offset: int

    def on(self, buffer):
        return buffer.view(self.dtype).as_strided(self.shape, self.strides, self.offset)

    def bits(self, buffer):
        return _bits(self.on(buffer))

    def write(self, buffer, value):
        """A broadcast axis takes the first entry's value."""
        first = tuple(slice(None if stride else 1) for stride in self.strides)
        self.bits(buffer)[first] = _bits(value)[first]


class Arena:
    def __init__(self, size=MARGIN):
        self.size = size

    def add(self, dtype, shape, arrangement="dense"):
        strides, shift = _strides(shape, arrangement), int(arrangement == "shifted")
        slot = Slot(dtype, tuple(shape), strides, self.size // dtype.itemsize + shift)
        span = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)) + 1 + shift
        self.size += room_for(span * dtype.itemsize)
        return slot

    def poisoned(self, spare):
        return torch.full((self.size + spare,), POISON, dtype=torch.uint8)

    @contextmanager
    def lending(self, buffer):
        """The library's results and scratch come from the buffer's spare end, so they too start as poison."""
        spare, lent = Arena(self.size), []

        def new_empty(like, size, dtype=None):
            lent.append(spare.add(dtype or like.dtype, size))
            assert spare.size <= len(buffer), "the call allocates more than its plan declares"
            return lent[-1].on(buffer)

        on_gpu = mock.patch.object(
            torch_internals, "empty_on_current_gpu", lambda size, _, dtype: new_empty(None, size, dtype)
        )
        with on_gpu, mock.patch.object(torch.Tensor, "new_empty", new_empty):
            yield lent


def room_for(size):
    return math.ceil(size / 256) * 256 + MARGIN


def twin(tensor, buffer):
    """The view of `buffer` that `tensor` is of its copy on a device. A tensor that lies elsewhere is copied."""
    if tensor.untyped_storage().nbytes() != len(buffer):
        return tensor.cpu()
    return Slot(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()).on(buffer)


def check_only_written(slots, before, after):
    """This destroys the slots' contents."""
    for slot, buffer in product(slots, (before, after)):
        slot.bits(buffer).fill_(-1)
    stray = before.numpy() != after.numpy()
    assert not stray.any(), f"{stray.sum()} bytes outside the outputs were written, from byte {stray.argmax()} on"
