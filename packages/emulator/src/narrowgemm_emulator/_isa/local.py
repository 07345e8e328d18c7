"""The DS instructions that read and write LDS."""

from collections.abc import Callable

import numpy as np

from .._machine import banks
from .._machine.arrays import Array
from .._machine.ordering import Queue
from .._machine.program import Step
from .._machine.state import Waves
from .operands import Decoding, family, raw
from .syntax import Operand
from .transfers import (
    ATOMIC,
    DATA,
    Accesses,
    Data,
    accesses,
    atomic_update,
    data_type,
    filler,
    lds_lanes,
    stored,
    transposer,
)

Locator = Callable[[Waves], Accesses]

# The element bits, the bytes a lane loads, and the lane from which lane l gets its e-th element.
TRANSPOSES: dict[str, tuple[int, int, Callable[[Array, Array], Array]]] = {
    "read_b64_tr_b16": (16, 8, lambda lane, e: lane & ~15 | lane >> 2 & 3 | 4 * e),
    "read_b64_tr_b8": (8, 8, lambda lane, e: lane & ~15 | lane >> 3 & 1 | 2 * e),
    "read_b64_tr_b4": (4, 8, lambda lane, e: lane & ~15 | e),
    "load_tr16_b128": (16, 16, lambda lane, e: lane & ~7 | e),
    "load_tr8_b64": (8, 8, lambda lane, e: lane & ~15 | lane >> 1 & 4 | e & 3 | (e & 4) << 1),
    "load_tr4_b64": (4, 8, lambda lane, e: lane >> 1 & 8 | e & 7 | (e & 8) << 1),
}


def _locator(d: Decoding, address: Operand, offset: int) -> Locator:
    d.queue = Queue.LDS
    read = raw(address)
    return lambda waves: accesses(waves, read(waves) + np.uint32(offset), lds_lanes(waves, read(waves)))


def _pair_locators(d: Decoding, address: Operand, size: int, strided: str | None) -> list[Locator]:
    return [_locator(d, address, d.number(name) * size * (64 if strided else 1)) for name in ("offset0", "offset1")]


def _read(waves: Waves, at: Accesses, size: int) -> Array:
    return at.spread(waves, waves.batch.lds.read(at.waves, at.addresses, size, Queue.LDS))


@family(rf"ds_(?:read|load)_{DATA}")
def _load(d: Decoding, suffix: str) -> Step:
    destination, address = d.expect(2)
    data, locate, read_address = data_type(suffix), _locator(d, address, d.number("offset")), raw(address)
    fill, banked = filler(d, destination, data, Queue.LDS), d.target.gfx950 and data.size in banks.PHASES

    def step(waves: Waves) -> None:
        batch, at = waves.batch, locate(waves)
        if banked:  # the offset moves every lane alike
            batch.bank_conflicts[batch.line] += banks.extra_passes(read_address(waves), waves.active, data.size)
        if batch.lds_barriers.cells and data.size in (4, 8):
            batch.lds_barriers.poll(at.waves, at.addresses)
        fill(waves, _read(waves, at, data.size))

    return step


@family(r"ds_(?:read2|load_2addr)(st64|_stride64)?_(b32|b64)")
def _load_two(d: Decoding, strided: str | None, suffix: str) -> Step:
    destination, address = d.expect(2)
    size = data_type(suffix).size
    locators, fill = (
        _pair_locators(d, address, size, strided),
        filler(d, destination, Data(2 * size, False, None), Queue.LDS),
    )
    return lambda waves: fill(waves, np.concatenate([_read(waves, locate(waves), size) for locate in locators], axis=2))


@family(rf"ds_({'|'.join(TRANSPOSES)})")
def _load_transposed(d: Decoding, name: str) -> Step:
    destination, address = d.expect(2)
    bits, size, source_lane = TRANSPOSES[name]
    locate, transpose = _locator(d, address, d.number("offset")), transposer(source_lane, bits, size, d.target.lanes)
    fill = filler(d, destination, Data(size, False, None), Queue.LDS)
    return lambda waves: fill(waves, transpose(waves, _read(waves, locate(waves), size)))


def _storing(locators: list[Locator], sources: list[Operand], data: Data) -> Step:
    readers = [stored(source, data) for source in sources]

    def step(waves: Waves) -> None:
        for locate, read in zip(locators, readers, strict=True):
            at = locate(waves)
            waves.batch.lds.write(at.waves, at.addresses, at.pick(read(waves)), Queue.LDS)

    return step


@family(rf"ds_(?:write|store)_{DATA}")
def _store(d: Decoding, suffix: str) -> Step:
    address, source = d.expect(2)
    return _storing([_locator(d, address, d.number("offset"))], [source], data_type(suffix))


@family(r"ds_(?:write2|store_2addr)(st64|_stride64)?_(b32|b64)")
def _store_two(d: Decoding, strided: str | None, suffix: str) -> Step:
    address, *sources = d.expect(3)
    data = data_type(suffix)
    return _storing(_pair_locators(d, address, data.size, strided), sources, data)


@family(rf"ds_(?:{ATOMIC}|(cmpst|cmpstore))(_rtn)?_([biuf](?:32|64)|b?f16)")
def _atomic(d: Decoding, name: str | None, compares: str | None, returns: str | None, kind: str) -> Step:
    operands = d.expect(2 + bool(compares) + bool(returns))
    address, *sources = operands[bool(returns) :]
    size, update = atomic_update(name or "cmpswap", kind)
    data, locate = Data(size, False, None), _locator(d, address, d.number("offset"))
    readers = [stored(source, data) for source in (sources[::-1] if compares == "cmpst" else sources)]
    fill = filler(d, operands[0], data, Queue.LDS) if returns else None

    def step(waves: Waves) -> None:
        at = locate(waves)
        given = at.pick(np.concatenate([read(waves) for read in readers], axis=2))
        old = waves.batch.lds.atomic(at.waves, at.addresses, size, given, update)
        if fill:
            fill(waves, at.spread(waves, old))

    return step


@family(r"ds_atomic_barrier_arrive_rtn_b64")
def _arrive(d: Decoding) -> Step:
    destination, address, counts = d.expect(3)
    locate, read = _locator(d, address, d.number("offset")), raw(counts, "b64")
    fill = filler(d, destination, Data(8, False, None), Queue.LDS)

    def step(waves: Waves) -> None:
        at = locate(waves)
        before = waves.batch.lds_barriers.arrive(at.waves, at.addresses, at.pick(read(waves)), Queue.LDS)
        fill(waves, at.spread(waves, before[:, None].view(np.uint8)))

    return step


@family(r"ds_atomic_async_barrier_arrive_b64")
def _arrive_after_loads(d: Decoding) -> Step:
    locate = _locator(d, d.expect(1)[0], d.number("offset"))
    d.queue = Queue.ASYNC_LOAD

    def step(waves: Waves) -> None:
        at = locate(waves)
        waves.batch.lds_barriers.arrive(at.waves, at.addresses, np.ones_like(at.waves), Queue.ASYNC_LOAD)

    return step
