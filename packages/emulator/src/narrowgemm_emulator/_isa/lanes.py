"""Instructions that move values between lanes or registers without touching memory."""

import re

import numpy as np

from .._errors import Unsupported
from .._machine.arrays import Array
from .._machine.ordering import Queue
from .._machine.program import Step
from .._machine.state import Waves
from .operands import Decoding, bits_writer, family, raw


def _from_lanes(waves: Waves, values: Array, lanes: Array) -> Array:
    return np.take_along_axis(np.broadcast_to(values, waves.shape), lanes.astype(np.intp), axis=1)


def _active_only(waves: Waves, values: Array) -> Array:
    """The LDS crossbar reads 0 from an inactive lane."""
    return values if waves.active is None else values * waves.active


@family(r"v_read(first)?lane_b32")
def _read_lane(d: Decoding, first: str | None) -> Step:
    destination, source, *chosen = d.expect(2 if first else 3)
    read, write, number = raw(source), bits_writer(destination, "b32"), raw(chosen[0]) if chosen else None

    def step(waves: Waves) -> None:
        if number:
            lane = number(waves) % waves.shape[1]
        else:
            lane = np.zeros((1, 1)) if waves.active is None else waves.active.argmax(axis=1)[:, None]
        write(waves, _from_lanes(waves, read(waves), lane), None)

    return step


@family(r"v_writelane_b32")
def _write_lane(d: Decoding) -> Step:
    destination, source, chosen = d.expect(3)
    read, number, write = raw(source), raw(chosen), bits_writer(destination, "b32")
    lane = np.arange(d.target.lanes)
    return lambda waves: write(waves, read(waves), number(waves) % len(lane) == lane)


@family(r"v_swap_(b16|b32)")
def _swap(d: Decoding, kind: str) -> Step:
    a, b = d.expect(2)
    read_a, read_b, write_a, write_b = raw(a), raw(b), bits_writer(a, kind), bits_writer(b, kind)

    def step(waves: Waves) -> None:
        old_a, old_b = read_a(waves).copy(), read_b(waves).copy()
        write_a(waves, old_b, waves.active)
        write_b(waves, old_a, waves.active)

    return step


@family(r"v_permlane(16|32)_swap_b32")
def _swap_rows(d: Decoding, size: str) -> Step:
    """Trades the odd rows of the first register for the even rows of the second."""
    a, b = d.expect(2)
    d.ignore("fi", "bound_ctrl", "op_sel")  # these only concern inactive lanes
    read_a, read_b, write_a, write_b = raw(a), raw(b), bits_writer(a, "b32"), bits_writer(b, "b32")
    lane = np.arange(d.target.lanes)
    partner, odd = lane ^ int(size), lane & int(size) != 0

    def step(waves: Waves) -> None:
        if waves.active is not None:
            waves.forbid(~waves.active[:, partner], "unsettled", "swaps with an inactive lane")
        to_a, to_b = read_b(waves)[:, partner], read_a(waves)[:, partner]
        write_a(waves, to_a, waves.among_active(odd))
        write_b(waves, to_b, waves.among_active(~odd))

    return step


@family(r"v_permlane(x?)16(_var)?_b32")
def _permute_rows(d: Decoding, across: str, variable: str | None) -> Step:
    destination, source, *selectors = d.expect(3 if variable else 4)
    fetch_inactive, zero_fill, *_ = d.bits("op_sel")
    read, write, (low, high) = raw(source), bits_writer(destination, "b32"), (raw(selectors[0]), raw(selectors[-1]))
    lane = np.arange(d.target.lanes)
    row = lane & ~15 ^ (16 if across else 0)

    def step(waves: Waves) -> None:
        column = low(waves) if variable else np.where(lane & 8, high(waves), low(waves)) >> 4 * (lane & 7)
        chosen, lanes = row + (column & 15), waves.active
        values = _from_lanes(waves, read(waves), chosen)
        if lanes is not None and not fetch_inactive:
            valid = _from_lanes(waves, lanes, chosen)
            values, lanes = values * valid, lanes if zero_fill else lanes & valid
        write(waves, values, lanes)

    return step


@family(r"ds_(b?)permute(_fi)?_b32")
def _permute(d: Decoding, backward: str, fetch_inactive: str | None) -> Step:
    destination, address, source = d.expect(3)
    d.queue, d.filled = Queue.LDS, destination
    read_address, read, write, offset = raw(address), raw(source), bits_writer(destination, "b32"), d.number("offset")

    def step(waves: Waves) -> None:
        other, values = (read_address(waves) + offset) // 4 % waves.shape[1], read(waves)
        if backward:
            result = _from_lanes(waves, values if fetch_inactive else _active_only(waves, values), other)
        else:
            result, sending = np.zeros(waves.shape, np.uint32), waves.among_active(np.array(True))
            result[np.nonzero(sending)[0], other[sending]] = values[sending]
        write(waves, result, waves.active)

    return step


def _swizzled_lanes(pattern: str, lane: Array) -> Array:
    mode, *given = re.findall(r"\w+", pattern.removeprefix("swizzle"))
    if mode == "BITMASK_PERM":
        keep, force, flip = (int("".join("01"[c in letters] for c in given[0]), 2) for letters in ("pi", "1", "i"))
        return np.asarray((lane & (keep | 32) | force) ^ flip)
    n = [int(value) for value in given]
    if mode == "QUAD_PERM":
        return np.asarray(lane & ~3 | np.array(n)[lane & 3])
    if mode == "BROADCAST":
        return lane & -n[0] | n[1]
    if mode in ("SWAP", "REVERSE"):
        return np.asarray(lane ^ n[0] - (mode == "REVERSE"))
    raise Unsupported(f"the swizzle {pattern} is not modelled")


@family(r"ds_swizzle_b32")
def _swizzle(d: Decoding) -> Step:
    destination, source = d.expect(2)
    d.queue, d.filled = Queue.LDS, destination
    chosen = _swizzled_lanes(d.modifiers.pop("offset", "0"), np.arange(d.target.lanes))
    read, write = raw(source), bits_writer(destination, "b32")
    return lambda waves: write(waves, _active_only(waves, read(waves))[:, chosen], waves.active)
