"""What all memory instructions share: their data types, their atomics, and the step between lanes and accesses."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._errors import Unsupported
from .._machine.arrays import Array
from .._machine.global_memory import Update
from .._machine.ordering import Queue
from .._machine.state import Waves
from .numbers import DTYPES, lane_bytes, lane_words, larger, smaller
from .operands import Decoding, Reader, field_writer, words, words_writer
from .operations import Function
from .syntax import Operand

_SIZES = {
    **dict.fromkeys(("ubyte", "sbyte", "byte", "u8", "i8", "b8"), 1),
    **dict.fromkeys(("ushort", "sshort", "short", "u16", "i16", "b16"), 2),
    **{f"dword{f'x{count}' * (count > 1)}": 4 * count for count in (1, 2, 3, 4, 8, 16)},
    **{f"b{32 * count}": 4 * count for count in (1, 2, 3, 4, 8, 16)},
}
DATA = rf"((?:d16_(?:hi_)?)?(?:{'|'.join(_SIZES)})(?:_d16(?:_hi)?)?)"


class Data(NamedTuple):
    """`half` is set for the d16 forms, which move half of a register."""

    size: int
    signed: bool
    half: int | None


def data_type(suffix: str) -> Data:
    parts = suffix.split("_")
    name = next(part for part in parts if part in _SIZES)
    return Data(_SIZES[name], name in ("sbyte", "sshort", "i8", "i16"), int("hi" in parts) if "d16" in parts else None)


class Accesses(NamedTuple):
    """One access for each chosen lane, in the order of waves and then lanes. `lanes` is None for all of them."""

    lanes: Array | None
    waves: Array
    addresses: Array

    def pick(self, per_lane: Array) -> Array:
        return per_lane.reshape(-1, *per_lane.shape[2:]) if self.lanes is None else per_lane[self.lanes]

    def spread(self, waves: Waves, rows: Array) -> Array:
        """[access, byte] to [wave, lane, byte], with zeros for the other lanes."""
        if self.lanes is None:
            return rows.reshape(*waves.shape, -1)
        per_lane = np.zeros((*waves.shape, rows.shape[1]), np.uint8)
        per_lane[self.lanes] = rows
        return per_lane


def accesses(waves: Waves, addresses: Array, lanes: Array | None) -> Accesses:
    addresses = np.broadcast_to(addresses.astype(np.int64, copy=False), waves.shape)
    if lanes is None or lanes.all():
        return Accesses(None, waves.lane_waves.reshape(-1), addresses.reshape(-1))
    return Accesses(lanes, waves.lane_waves[lanes], addresses[lanes])


def lds_lanes(waves: Waves, addresses: Array) -> Array:
    """LDS drops an access that is out of range, and Triton switches lanes off with this one such address."""
    return waves.among_active(addresses != 0x7FFFFFFF)


def filler(d: Decoding, destination: Operand, data: Data, queue: Queue) -> Callable[[Waves, Array], None]:
    """Takes [wave, lane, byte]. With ECC registers, which gfx950 has, a d16 load does not keep the other half."""
    partial = data.half is not None and not d.target.gfx950
    d.queue, d.filled = queue, replace(destination, half=data.half if partial else None)
    if data.size >= 4:
        write = words_writer(destination, data.size // 4)
        return lambda waves, loaded: write(waves, lane_words(loaded), waves.active)
    dtype, shift = f"{'i' if data.signed else 'u'}{data.size}", 16 * (data.half or 0)
    write = field_writer(destination, shift if partial else 0, 16 if partial else 32)

    def fill(waves: Waves, loaded: Array) -> None:
        bits = loaded.view(dtype)[:, :, 0].astype(np.uint32)
        write(waves, bits if partial or data.half is None else (bits & 0xFFFF) << shift, waves.active)

    return fill


def stored(source: Operand, data: Data) -> Reader:
    """[wave, lane, byte]."""
    if source.file != "v":
        raise Unsupported(f"{source.text} is not modelled as the data of a memory instruction")
    read, begin = words(source, max(data.size // 4, 1)), 2 * (data.half or 0)
    return lambda waves: lane_bytes(read(waves))[:, :, begin : begin + data.size]


_ATOMICS: dict[str, Function] = {
    **dict.fromkeys(("swap", "wrxchg", "storexchg"), lambda old, new: new),
    **dict.fromkeys(("add", "pk_add"), np.add),
    **dict.fromkeys(("max", "max_num", "smax", "umax"), larger),
    **dict.fromkeys(("min", "min_num", "smin", "umin"), smaller),
    "sub": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "cmpswap": lambda old, pair: np.where(old == pair[:, 1:], pair[:, :1], old),
}
ATOMIC = f"({'|'.join(_ATOMICS)})"


def atomic_update(name: str, kind: str | None) -> tuple[int, Update]:
    """The size of the cell, and its new bytes from the old ones and the operand's. gfx950 may omit the type."""
    if kind in (None, "x2"):
        kind = f"{'i' if name in ('smin', 'smax') else 'u'}{64 if kind else 32}"
    dtype, function = DTYPES[kind], _ATOMICS[name]
    return (
        max(dtype.itemsize, 4),
        lambda old, operand: function(old.view(dtype), operand.view(dtype)).astype(dtype).view(np.uint8),
    )


def transposer(
    source_lane: Callable[[Array, Array], Array], bits: int, size: int, lanes: int
) -> Callable[[Waves, Array], Array]:
    """Of the n elements that a lane loads, lane l's e-th result is element l % n of lane `source_lane(l, e)`."""
    count = size * 8 // bits
    lane, element = np.arange(lanes)[:, None], np.arange(count)
    chosen = source_lane(lane, element) * count + lane % count

    def transpose(waves: Waves, data: Array) -> Array:
        if waves.active is not None:
            waves.forbid(
                np.asarray(~waves.active.all(axis=1, keepdims=True)), "unsettled", "transposes with inactive lanes"
            )
        if bits == 4:
            nibbles = np.stack([data & 15, data >> 4], axis=3).reshape(len(data), -1).take(chosen, axis=1)
            return np.asarray(nibbles[:, :, ::2] | nibbles[:, :, 1::2] << 4)
        return np.asarray(data.view(f"u{bits // 8}").reshape(len(data), -1).take(chosen, axis=1).view(np.uint8))

    return transpose
