"""How buffer, global and flat instructions form their addresses."""

from collections.abc import Callable

import numpy as np

from .._errors import Unsupported
from .._machine.arrays import Array, first
from .._machine.state import Waves
from .operands import Decoding, joined, raw, words
from .syntax import Operand

# Gives each lane's address, and the lanes that reach memory: None for all.
Addresser = Callable[[Waves], tuple[Array, Array | None]]


def is_coherent(d: Decoding) -> bool:
    """Whether the access has the scope of the whole GPU."""
    return "sc1" in d.modifiers or d.modifiers.get("scope") in ("SCOPE_DEV", "SCOPE_SYS")


def ignore_cache_policy(d: Decoding) -> None:
    d.ignore("sc0", "sc1", "nt", "glc", "slc", "th", "scope", "nv")


def global_addresser(d: Decoding, operands: list[Operand], size: int, offset: int) -> Addresser:
    """`operands` are a 64-bit vector address, or a 32-bit one and a scalar base."""
    vector, *rest = operands
    if not rest or rest[0].text in ("off", "null"):
        whole = raw(vector, "b64")
        return lambda waves: (whole(waves).view(np.int64) + offset, waves.active)
    base, index, scale = raw(rest[0], "b64"), raw(vector), size if d.flag("scale_offset") else 1
    dtype = np.uint32 if d.target.gfx950 else np.int32
    return lambda waves: (
        base(waves).view(np.int64) + offset + index(waves).view(dtype).astype(np.int64) * scale,
        waves.active,
    )


def _descriptor_gfx950(fields: Array) -> tuple[Array, Array, Array]:
    """Base, size, and whether a mode is on that changes addressing. Bit 62 makes the stride only a cache hint."""
    strided = (fields[1] >> 16 & 0x3FFF != 0) & (fields[1] >> 30 & 1 == 0)
    special = strided | (fields[1] >> 31 != 0) | (fields[3] >> 23 & 1 != 0) | (fields[3] >> 30 != 0)
    return joined(fields).view(np.int64) & (1 << 48) - 1, fields[2].astype(np.int64), special


def _descriptor_gfx1250(fields: Array) -> tuple[Array, Array, Array]:
    size = fields[1] >> 25 | (joined(fields[2:]).view(np.int64) & (1 << 38) - 1) << 7
    special = (fields[3] >> 12 & 0x3FFF != 0) | (fields[3] >> 28 & 1 != 0) | (fields[3] >> 30 != 0)
    return joined(fields).view(np.int64) & (1 << 57) - 1, size, special


def buffer_addresser(d: Decoding, operands: list[Operand], size: int, offset: int) -> Addresser:
    """Lanes past the descriptor's size load zeros and store nothing."""
    vector, descriptor, scalar = operands
    if d.flag("offen") == (vector.text == "off"):
        raise Unsupported(f"{d.name} is modelled with offen or with no vector address, and not with idxen")
    read_vector = raw(Operand("0", "constant") if vector.text == "off" else vector)
    read_fields, read_scalar, gfx950 = words(descriptor, 4), raw(scalar), d.target.gfx950

    def address(waves: Waves) -> tuple[Array, Array | None]:
        base, limit, special = (_descriptor_gfx950 if gfx950 else _descriptor_gfx1250)(read_fields(waves))
        if special.any():
            raise Unsupported("a buffer descriptor with a stride, a swizzle, lane ids or another type is not modelled")
        own = read_vector(waves).astype(np.int64) + offset
        own = own & 0xFFFFFFFF if gfx950 else own
        total = np.broadcast_to(own + read_scalar(waves), waves.shape)
        inside = total <= limit - size
        if not inside.all() and (doubtful := waves.among_active(~inside & (own < limit))).any():
            wave = first(doubtful)
            lane = first(doubtful[wave])
            reason = "straddles" if total[wave, lane] < limit[wave, 0] else "is moved only by its scalar offset past"
            reason += f" the end of its descriptor's {limit[wave, 0]} bytes, where GPUs and manuals differ"
            raise waves.batch.memory.refuse(int(waves.ids[wave]), int(base[wave, 0] + total[wave, lane]), size, reason)
        return base + total, waves.among_active(inside)

    return address
