"""gfx1250's tensor data mover, which copies a tile of up to five dimensions between global memory and LDS.

The descriptor's four SGPR groups are read as one string of bits. Dimension 0 is the contiguous one.
"""

import math
from typing import NamedTuple

import numpy as np

from .._errors import Unsupported, Violation
from .._machine.arrays import Array, first
from .._machine.ordering import Queue
from .._machine.program import Step
from .._machine.state import Batch, Waves
from .addressing import ignore_cache_policy
from .operands import Decoding, family, words
from .syntax import Operand

# Fields as (first bit, width). The extents count from the tile's first element, and strides are in elements.
EXTENTS = ((176, 32), (208, 32), (384, 32), (416, 32), (560, 32))
TILES = ((240, 16), (256, 16), (272, 16), (496, 16), (592, 16))
STRIDES = ((288, 48), (336, 48), (448, 48), (512, 48))
_ENABLED, _WIDE_INDICES, _GATHERS, _LDS_ADDRESS, _ADDRESS = (0, 2), (30, 1), (31, 1), (32, 32), (64, 57)
_MULTICAST, _ELEMENT_LOG2, _SIGNALS, _ITERATES = (128, 16), (144, 2), (146, 1), (147, 1)
_PADS, _PAD_INTERVAL, _PAD_AMOUNT, _BARRIER = (148, 1), (150, 3), (153, 7), (160, 16)
_INDICES = 384
_GROUP_DWORDS = (4, 8, 4, 4)
_LONGEST_PIECE = 256
# AMD-AGI/Primus-Turbo pull request 508 saw a page fault beyond it; ROCm/aiter pull request 4988 cured one with it.
_INNER_BOUND_DISPUTE = "is kept in the tensor only by a load's inner bound, which may not limit a GPU's addresses"


class _Shape(NamedTuple):
    """What the waves of one numpy step have in common."""

    gathers: int
    wide_indices: int
    element_log2: int
    pads: int
    pad_interval: int
    pad_amount: int
    tile: tuple[int, ...]


_SHAPE_FIELDS = (_GATHERS, _WIDE_INDICES, _ELEMENT_LOG2, _PADS, _PAD_INTERVAL, _PAD_AMOUNT, *TILES)


def _field(descriptors: Array, position: int, width: int) -> Array:
    """`descriptors` is [dword, wave] in int64."""
    word, shift = divmod(position, 32)
    value = descriptors[word] >> shift
    if shift + width > 32:
        value = value | descriptors[word + 1] << 32 - shift
    return np.asarray(value & (1 << width) - 1)


def _rows(descriptors: Array, shape: _Shape) -> tuple[Array, Array]:
    """For each wave and each row of its tile: the offset in elements, and whether the tensor has that row."""
    if shape.gathers:
        width = 32 if shape.wide_indices else 16
        if shape.tile[1] * width > 256:
            raise Unsupported(f"a gather of {shape.tile[1]} rows has more indices than a descriptor holds")
        index = np.array([_field(descriptors, _INDICES + n * width, width) for n in range(shape.tile[1])], np.int64)
        coordinates = index.reshape(-1, descriptors.shape[1]).T[None]
    else:
        rank = max(dimension for dimension, size in enumerate(shape.tile) if size) + 1
        outer = shape.tile[1:rank][::-1]
        coordinates = np.indices(outer).reshape(len(outer), 1, math.prod(outer))[::-1]
    offsets = np.zeros((descriptors.shape[1], coordinates.shape[2]), np.int64)
    present = np.ones(offsets.shape, bool)
    for coordinate, extent, stride in zip(coordinates, EXTENTS[1:], STRIDES, strict=False):
        offsets += coordinate * _field(descriptors, *stride)[:, None]
        present &= coordinate < _field(descriptors, *extent)[:, None]
    return offsets, present


def _transfer(batch: Batch, ids: Array, descriptors: Array, shape: _Shape, loads: bool) -> None:
    """Loads fill what lies outside the tensor with zeros, and stores skip it. Only loads pad LDS."""
    element = 1 << shape.element_log2
    row_bytes, interval = shape.tile[0] * element, 8 << shape.pad_interval if shape.pads and loads else 0
    valid_bytes = np.minimum(_field(descriptors, *EXTENTS[0]) * element, row_bytes)
    piece = math.gcd(row_bytes, interval, _LONGEST_PIECE, *valid_bytes.tolist())
    offsets, present = _rows(descriptors, shape)
    column = np.arange(0, row_bytes, piece)
    inside = present[:, :, None] & (column < valid_bytes[:, None, None])
    starts = _field(descriptors, *_ADDRESS)[:, None] + offsets * element
    far = (starts[:, :, None] + column)[inside]
    packed = np.arange(offsets.shape[1])[:, None] * row_bytes + column
    if interval:
        packed += packed // interval * 4 * (shape.pad_amount + 1)
    near = _field(descriptors, *_LDS_ADDRESS)[:, None, None] + packed
    owners = np.broadcast_to(ids[:, None, None], near.shape)
    if loads:
        data = np.zeros((*near.shape, piece), np.uint8)
        data[inside] = batch.memory.load(owners[inside], far, piece)
        cut = present & (valid_bytes < row_bytes)[:, None]
        batch.memory.check_passed_over(owners[:, :, 0][cut], starts[cut], row_bytes, _INNER_BOUND_DISPUTE)
        batch.lds.write(owners.reshape(-1), near.reshape(-1), data.reshape(-1, piece), Queue.TENSOR)
    else:
        batch.memory.store(owners[inside], far, batch.lds.read(owners[inside], near[inside], piece, Queue.TENSOR))


@family(r"tensor_(load_to|store_from)_lds(?:_d2)?")
def _tensor_copy(d: Decoding, direction: str) -> Step:
    operands = d.expect(2, 4) + [Operand("null", "word")] * 2
    readers = [words(operand, count) for operand, count in zip(operands, _GROUP_DWORDS, strict=False)]
    ignore_cache_policy(d)
    d.queue = Queue.TENSOR

    def step(waves: Waves) -> None:
        groups = [
            np.broadcast_to(group[:, :, 0], (len(group), len(waves.ids))) for group in (r(waves) for r in readers)
        ]
        descriptors = np.concatenate(groups).astype(np.int64)
        count = _field(descriptors, *_ENABLED)
        if (count > 1).any():
            raise Violation("unsettled", "has a descriptor count above 1", int(waves.ids[first(count > 1)]))
        ids, descriptors = waves.ids[count == 1], descriptors[:, count == 1]
        for name, field in (("multicast", _MULTICAST), ("iteration", _ITERATES)):
            if _field(descriptors, *field).any():
                raise Unsupported(f"a tensor transfer with {name} is not modelled")
        shapes = np.stack([_field(descriptors, *field) for field in _SHAPE_FIELDS], axis=1)
        for row in sorted(set(map(tuple, shapes.tolist()))):
            shape, alike = _Shape._make([*row[: -len(TILES)], row[-len(TILES) :]]), (shapes == row).all(axis=1)
            if shape.tile[0]:
                _transfer(waves.batch, ids[alike], descriptors[:, alike], shape, direction == "load_to")
        signals = _field(descriptors, *_SIGNALS) == 1
        if signals.any():
            cells = _field(descriptors, *_BARRIER)[signals] << 3
            waves.batch.lds_barriers.arrive(ids[signals], cells, np.ones_like(cells), Queue.TENSOR)

    return step
