"""Instructions on global and scratch memory, and those that copy between global memory and LDS."""

from dataclasses import replace

import numpy as np

from .._errors import Unsupported, Violation
from .._machine.arrays import Array, first, gather, scatter
from .._machine.ordering import Queue
from .._machine.program import Step
from .._machine.state import M0, Waves
from .addressing import Addresser, buffer_addresser, global_addresser, ignore_cache_policy, is_coherent
from .operands import Decoding, family, raw, words_writer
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


def _store_queue(d: Decoding) -> Queue:
    return Queue.LOAD if d.target.gfx950 else Queue.STORE


def _addresser(d: Decoding, space: str, operands: list[Operand], size: int, offset: int | None = None) -> Addresser:
    ignore_cache_policy(d)
    build = buffer_addresser if space == "buffer" else global_addresser
    return build(d, operands, size, d.number("offset") if offset is None else offset)


def _data_and_address(d: Decoding, space: str, operands: list[Operand]) -> tuple[Operand, list[Operand]]:
    """A buffer instruction names its data first, and the others name it second."""
    if len(operands) not in {"buffer": (4,), "global": (3,), "flat": (2, 3)}[space]:
        raise Unsupported(f"{d.name} is not modelled with {len(d.operands)} operands")
    return (operands[0], operands[1:]) if space == "buffer" else (operands[1], operands[::2])


def _fetch(waves: Waves, addresses: Array, lanes: Array | None, size: int, coherent: bool = False) -> Array:
    at = accesses(waves, addresses, lanes)
    return at.spread(waves, waves.batch.memory.load(at.waves, at.addresses, size, coherent))


@family(rf"(buffer|global|flat)_load_(lds_)?{DATA}")
def _load(d: Decoding, space: str, to_lds: str | None, suffix: str) -> Step:
    data, coherent = data_type(suffix), is_coherent(d)
    if to_lds or d.flag("lds"):
        return _load_to_lds(d, space, data.size)
    destination, *operands = d.expect(*{"buffer": (4,), "global": (3,), "flat": (2, 3)}[space])
    address, fill = _addresser(d, space, operands, data.size), filler(d, destination, data, Queue.LOAD)
    return lambda waves: fill(waves, _fetch(waves, *address(waves), data.size, coherent))


@family(r"global_load_tr(8_b64|16_b128)")
def _load_transposed(d: Decoding, form: str) -> Step:
    destination, *operands = d.expect(3)
    bits = int(form.split("_")[0])
    size = bits  # eight elements
    address, fill = _addresser(d, "global", operands, size), filler(d, destination, Data(size, False, None), Queue.LOAD)
    transpose = transposer(lambda lane, element: lane & ~7 | element, bits, size, d.target.lanes)
    return lambda waves: fill(waves, transpose(waves, _fetch(waves, *address(waves), size)))


@family(rf"(buffer|global|flat)_store_{DATA}")
def _store(d: Decoding, space: str, suffix: str) -> Step:
    data, (source, operands) = data_type(suffix), _data_and_address(d, space, d.operands)
    coherent = is_coherent(d)
    address, read = _addresser(d, space, operands, data.size), stored(source, data)
    d.queue = _store_queue(d)

    def step(waves: Waves) -> None:
        at = accesses(waves, *address(waves))
        waves.batch.memory.store(at.waves, at.addresses, at.pick(read(waves)), coherent)

    return step


@family(rf"(buffer|global|flat)_atomic_{ATOMIC}(?:_(x2|[biuf](?:32|64)|b?f16))?")
def _atomic(d: Decoding, space: str, name: str, kind: str | None) -> Step:
    returns = d.flag("sc0") or "RETURN" in d.modifiers.get("th", "")
    size, update = atomic_update(name, kind)
    source, operands = _data_and_address(d, space, d.operands[returns and space != "buffer" :])
    address = _addresser(d, space, operands, size)
    read = stored(source, Data(size * (2 if name == "cmpswap" else 1), False, None))
    d.queue = _store_queue(d)
    destination = replace(d.operands[0], count=size // 4)
    fill = filler(d, destination, Data(size, False, None), Queue.LOAD) if returns else None
    d.reads_filled = space == "buffer"

    def step(waves: Waves) -> None:
        at = accesses(waves, *address(waves))
        old = waves.batch.memory.atomic(at.waves, at.addresses, size, at.pick(read(waves)), update)
        if fill:
            fill(waves, at.spread(waves, old))

    return step


def _load_to_lds(d: Decoding, space: str, size: int) -> Step:
    """gfx950 packs the lanes' data from M0 on. Lanes past a buffer's end write zeros."""
    if size < 4:
        raise Unsupported(f"{d.name} to LDS is not modelled")
    offset = d.number("offset")
    address = _addresser(d, space, d.expect(3 if space == "buffer" else 2), size, offset)
    placement = offset + np.arange(d.target.lanes) * (4 if size == 4 else 16)
    d.queue = Queue.LOAD

    def step(waves: Waves) -> None:
        base = waves.scalars[M0, waves.rows]
        to = accesses(waves, base + placement, lds_lanes(waves, base))
        waves.batch.lds.write(to.waves, to.addresses, to.pick(_fetch(waves, *address(waves), size)), Queue.LOAD)

    return step


@family(r"global_(load_async_to|store_async_from)_lds_(b8|b32|b64|b128)")
def _copy_asynchronously(d: Decoding, direction: str, suffix: str) -> Step:
    """The immediate offset applies to both addresses."""
    loads, size, offset = direction.startswith("load"), data_type(suffix).size, d.number("offset")
    local, *operands = d.expect(3) if loads else (d.expect(3)[1], *d.operands[::2])
    address, read_local = _addresser(d, "global", operands, size, offset), raw(local)
    queue = d.queue = Queue.ASYNC_LOAD if loads else Queue.ASYNC_STORE

    def step(waves: Waves) -> None:
        batch, local_addresses = waves.batch, read_local(waves) + np.uint32(offset % (1 << 32))
        lanes = lds_lanes(waves, read_local(waves))
        near, far = accesses(waves, local_addresses, lanes), accesses(waves, address(waves)[0], lanes)
        if loads:
            batch.lds.write(near.waves, near.addresses, batch.memory.load(far.waves, far.addresses, size), queue)
        else:
            batch.memory.store(far.waves, far.addresses, batch.lds.read(near.waves, near.addresses, size, queue))

    return step


@family(rf"s_load_{DATA}")
def _scalar_load(d: Decoding, suffix: str) -> Step:
    destination, base, index = d.expect(3)
    data, offset = data_type(suffix), d.number("offset")
    ignore_cache_policy(d)
    read_base, read_index = raw(base, "b64"), raw(index, "i64" if index.file == "constant" else "u32")
    write, scale = words_writer(destination, max(data.size // 4, 1)), data.size if d.flag("scale_offset") else 1
    d.queue, d.filled = Queue.SCALAR, destination

    def step(waves: Waves) -> None:
        memory = waves.batch.memory
        addresses = (read_base(waves).view(np.int64) + read_index(waves).astype(np.int64) * scale + offset)[:, 0]
        addresses &= -min(data.size, 4)  # the unit ignores the low bits
        if d.target.gfx950 and data.size == 4 and not memory.holds(addresses, 4).all():
            loaded = _load_widened(waves, addresses)
        else:
            loaded = memory.load(waves.ids, addresses, data.size)
        dtype = f"{'i' if data.signed else 'u'}{min(data.size, 4)}"
        write(waves, loaded.view(dtype).astype(np.uint32).T[:, :, None], None)

    return step


def _load_widened(waves: Waves, addresses: Array) -> Array:
    """gfx950 has no narrower scalar load, so compilers read an aligned byte or short as a dword."""
    memory, loaded = waves.batch.memory, np.full((len(addresses), 4), 0xFF, np.uint8)
    for byte in range(4):
        wanted = memory.holds(addresses + byte, 1) | (byte == 0)
        loaded[wanted, byte : byte + 1] = memory.load(waves.ids[wanted], addresses[wanted] + byte, 1)
    return loaded


@family(rf"scratch_(load|store)_{DATA}")
def _scratch(d: Decoding, direction: str, suffix: str) -> Step:
    data, offset, loads = data_type(suffix), d.number("offset"), direction == "load"
    register, *parts = d.expect(3) if loads else (d.expect(3)[1], *d.operands[::2])
    scales = (data.size if d.flag("scale_offset") else 1, 1)
    readers = [(raw(part), scale) for part, scale in zip(parts, scales, strict=True) if part.text != "off"]
    ignore_cache_policy(d)

    def locate(waves: Waves) -> Accesses:
        _, lanes, capacity = waves.batch.scratch.shape
        own = np.full(waves.shape, offset) + sum(read(waves).view(np.int32) * scale for read, scale in readers)
        if (outside := waves.among_active((own < 0) | (own > capacity - data.size))).any():
            span = range(begin := int(own[outside][0]), begin + data.size)
            detail = f"{direction}s scratch bytes [{span.start}, {span.stop}), but a lane has {capacity}"
            raise Violation("out-of-bounds", detail, int(waves.ids[first(outside)]), "scratch", span)
        return accesses(waves, (waves.lane_waves * lanes + np.arange(lanes)) * capacity + own, waves.active)

    if loads:
        fill = filler(d, register, data, Queue.LOAD)

        def load(waves: Waves) -> None:
            at = locate(waves)
            fill(waves, at.spread(waves, gather(waves.batch.scratch.reshape(-1), at.addresses, data.size)))

        return load
    read = stored(register, data)
    d.queue = _store_queue(d)

    def store(waves: Waves) -> None:
        at = locate(waves)
        scatter(waves.batch.scratch.reshape(-1), at.addresses, at.pick(read(waves)))

    return store
