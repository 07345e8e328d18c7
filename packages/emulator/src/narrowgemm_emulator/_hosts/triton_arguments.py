"""Lays out a Triton launch's arguments as its AMD launcher does."""

import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from .._isa.tensor import EXTENTS, STRIDES, TILES
from .._machine.address_space import AddressSpace
from .._machine.views import view_of
from .addresses import AddressBook

_FLOATS = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "f32": np.float32, "fp64": np.float64}


def _integer(value: Any, size: int) -> bytes:
    return (int(value) % (1 << 8 * size)).to_bytes(size, "little")


class Arguments:
    def __init__(self, metadata: Any, space: AddressSpace, addresses: AddressBook) -> None:
        self._metadata, self._space, self._addresses = metadata, space, addresses
        self._descriptor_layouts = iter(getattr(metadata, "tensordesc_meta", None) or ())

    def pack(self, name: str, kind: Any, value: Any) -> Iterator[bytes]:
        if isinstance(kind, tuple):
            for index, (part_kind, part) in enumerate(zip(kind, value, strict=True)):
                yield from self.pack(f"{name}[{index}]", part_kind, part)
        elif kind.startswith("*"):
            yield _integer(self._pointer(name, value), 8)
        elif kind.startswith("tensordesc"):
            yield from self._descriptor(name, value)
        elif kind in _FLOATS:
            yield np.array(value, _FLOATS[kind]).tobytes()
        elif kind != "constexpr":
            yield _integer(value, math.ceil(int(kind[1:]) / 8))

    def scratch(self, workgroups: int) -> Iterator[bytes]:
        """Every kernel ends with pointers to the compiler's scratch memory and to the profiler's."""
        for name in ("global_scratch", "profile_scratch"):
            size = getattr(self._metadata, f"{name}_size", 0) * workgroups
            yield _integer(self._pointer(name, np.empty(size, np.uint8) if size else None), 8)

    def _pointer(self, name: str, value: Any) -> int:
        if value is None or (isinstance(value, int) and value == 0):
            return 0
        if isinstance(value, np.ndarray) or hasattr(value, "untyped_storage"):
            return self._space.place(name, view_of(value))
        address = value if isinstance(value, int) else value.data_ptr()  # such as triton.reinterpret's wrapper
        view = self._addresses.hold(address)
        if view is None:
            raise ValueError(f"{name} is the address {address:#x} of no known CPU tensor; pass it to run.register")
        return self._space.place(name, view) + address - view.pointer

    def _descriptor(self, name: str, descriptor: Any) -> Iterator[bytes]:
        address, layout = self._pointer(name, descriptor.base), next(self._descriptor_layouts, None)
        shape, strides = list(descriptor.shape), list(descriptor.strides)
        if layout is None:
            yield from (_integer(value, 8) for value in (address, *shape, *strides))
            yield _integer(descriptor.padding == "nan", 1)
            if hasattr(descriptor, "round_f32_to_tf32"):
                yield _integer(descriptor.round_f32_to_tf32, 1)
        else:
            yield _tdm_descriptor(address, shape, strides, layout, self._metadata.num_warps)
        yield from (_integer(size, 4) for size in shape)
        yield from (_integer(stride, 8) for stride in strides)


def _tdm_descriptor(address: int, shape: list[int], strides: list[int], layout: Any, warps: int) -> bytes:
    """The four SGPR groups of a tensor transfer, whose fields `_isa.tensor` reads. Each wave moves its share."""
    tile = []
    for size in layout["block_size"]:
        sharing = warps if len(shape) == 1 else min(warps, 1 << size.bit_length() - 1)
        tile.append(math.ceil(size / sharing))
        warps //= sharing
    element_bits = layout["elem_bits"]
    bits = 1 | address << 64 | 2 << 126 | (element_bits // 8).bit_length() - 1 << 144
    for interval, amount in layout.get("interval_padding_pairs") or ():
        interval, amount = interval * element_bits // 32, amount * element_bits // 32
        if interval and amount:
            bits |= 1 << 148 | interval.bit_length() - 2 << 150 | amount - 1 << 153
    for fields, values in ((EXTENTS, shape), (TILES, tile), (STRIDES, strides[:-1])):
        for (position, width), value in zip(fields, reversed(values), strict=False):
            bits |= value % (1 << width) << position
    return _integer(bits, 80)[: 48 if len(shape) <= 2 else 80]
