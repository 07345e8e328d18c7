"""An operand's parts in an arena."""

from dataclasses import replace
from typing import NamedTuple

import torch

import narrowgemm as ng
from harness.usages import FLOATS
from narrowgemm._dispatch.registry import find_layout
from narrowgemm._tensor.dtypes import STORAGE, as_bytes
from narrowgemm_formats import TiledLayout

from .arena import INPUT_ARRANGEMENTS, POISON

USUAL = ("dense", "padded", "padded")  # the fast paths take only these
INPUTS = (*USUAL, *INPUT_ARRANGEMENTS)


class Stored(NamedTuple):
    """An operand's format or float type, its layout, and the arrangements of its data and scales in memory.

    Zero points lie as the scales do. A global scale is one for the "tensor", for each "matrix" or for each "row".
    """

    kind: str
    layout: str = "plain"
    data: str = "dense"
    scale: str = "dense"
    global_scale: str = "tensor"

    @staticmethod
    def drawn(choose, kind, layout="plain"):
        if kind in FLOATS:
            return Stored(kind, data=choose(INPUTS))
        format, arrangement = ng.Format.of(kind), find_layout(layout)
        free_data = isinstance(arrangement, TiledLayout) and arrangement.data is None
        free_scale = arrangement.stored_shapes(format, (256, 256))[1] is None
        spread = choose(["tensor", "matrix", "row"]) if format.global_scale else "tensor"
        return Stored(kind, layout, *(choose(INPUTS) if free else "dense" for free in (free_data, free_scale)), spread)

    @property
    def per_byte(self):
        return 1 if self.kind in FLOATS else ng.Format.of(self.kind).per_byte


def _with_poisoned_padding(layout):
    if not isinstance(layout, TiledLayout):
        return layout
    tilings = {part: tiling for part in ("data", "scale") if (tiling := getattr(layout, part))}
    return replace(layout, **{part: replace(tiling, fill=POISON) for part, tiling in tilings.items()})


class Operand:
    def __init__(self, arena, stored, shape):
        self.kind, self.shape, self.layout = stored.kind, shape, find_layout(stored.layout)
        if stored.kind in FLOATS:
            self.format, self.slots = None, {"data": arena.add(getattr(torch, stored.kind), shape, stored.data)}
            return
        self.format = format = ng.Format.of(stored.kind)
        data, scale = self.layout.stored_shapes(format, shape)
        self.slots = {
            "data": arena.add(STORAGE[format.element], data, stored.data),
            "scale": arena.add(STORAGE[format.scale], scale or format.scale_shape(shape), stored.scale),
        }
        if format.zero_point:
            self.slots["zero_point"] = arena.add(torch.int8, format.scale_shape(shape), stored.scale)
        if format.global_scale:
            spread = {"tensor": (1,), "matrix": (*shape[:-2], 1, 1), "row": (*shape[:-1], 1)}[stored.global_scale]
            self.slots["global_scale"] = arena.add(torch.float32, spread)

    def fits(self):
        return self.format is None or not self.layout.rejects(self.format, self.shape)

    def named(self, name):
        """Its slots, under the names by which a kernel knows them."""
        return {name if part == "data" else f"{name}_{part}": slot for part, slot in self.slots.items()}

    def on(self, buffer):
        parts = {name: slot.on(buffer) for name, slot in self.slots.items()}
        if self.format is None:
            return parts["data"]
        return ng.QTensor.from_parts(format=self.format, layout=self.layout.name, shape=self.shape, **parts)

    def write(self, buffer, value):
        """Returns the plain operand that the buffer then stands for."""
        if self.format is None:
            self.slots["data"].write(buffer, value)
            return self.on(buffer)
        layout, parts = _with_poisoned_padding(self.layout), value.parts
        if self.format.global_scale:  # exact, and different for each matrix or row
            shape = self.slots["global_scale"].shape
            parts["global_scale"] = value.global_scale * (
                1.0 + torch.arange(torch.Size(shape).numel()).view(shape) % 3 % 2
            )
        data, scale = layout.pack(as_bytes(value.data), as_bytes(value.scale), self.format, self.shape)
        for name, part in (parts | {"data": data, "scale": scale}).items():
            self.slots[name].write(buffer, part)
        broadcast = {name: slot.on(buffer) for name, slot in self.slots.items() if 0 in slot.strides}
        return ng.QTensor(format=self.format, **parts | broadcast)

    def poison_rows(self, buffer, rows):
        """`rows` is a mask over [..., M] of a plain operand."""
        own_scales = self.format is not None and self.format.block[0] == 1
        for slot in (self.slots["data"], *[self.slots.get("scale")] * own_scales):
            if 0 not in slot.strides:
                slot.bits(buffer)[torch.from_numpy(rows)] = -1
