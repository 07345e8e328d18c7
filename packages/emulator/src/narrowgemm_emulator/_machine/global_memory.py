"""Loads, stores and atomics on the launch's tensors, each checked before it happens."""

from collections.abc import Callable, Iterator

import numpy as np

from .._errors import Kind, Violation
from .address_space import AddressSpace, Region
from .arrays import Array, first, gather, rounds, scatter
from .ownership import Ownership

Update = Callable[[Array, Array], Array]


class GlobalMemory:
    """Accesses come as flat arrays: the wave of the batch that makes each, and its address."""

    def __init__(self, space: AddressSpace, workgroups: Array) -> None:
        self._space, self._workgroups = space, workgroups
        self._ownership = Ownership(len(workgroups))
        self._written: set[Region] = set()
        self.group_of_wave: Array = np.zeros(0, np.int64)
        self.bytes_read = self.bytes_written = 0

    def load(self, waves: Array, addresses: Array, size: int, coherent: bool = False) -> Array:
        """A `coherent` load passes the caches that workgroups do not share, so it may poll another's flag."""
        data = np.empty((len(addresses), size), np.uint8)
        if coherent:
            self._ownership.acquire(self.group_of_wave[waves])
        for region, part, offsets in self._locate("reads", waves, addresses, size):
            if not coherent and any(region.view.overlaps(written.view) for written in self._written):
                self._check_owner(self._ownership.read, "reads", region, waves[part], offsets, size)
            data[part] = gather(region.view.memory, offsets, size)
            self.bytes_read += 0 if region.name.startswith("<") else len(offsets) * size
        return data

    def store(self, waves: Array, addresses: Array, data: Array, coherent: bool = False) -> None:
        size = data.shape[1]
        for region, part, offsets in self._locate("writes", waves, addresses, size):
            self._check_writable(region, waves[part], offsets, size)
            self._check_owner(self._ownership.write, "writes", region, waves[part], offsets, size)
            scatter(region.view.memory, offsets, data[part])
        if coherent:
            self._ownership.release(self.group_of_wave[waves])
        self.bytes_written += data.size

    def atomic(self, waves: Array, addresses: Array, size: int, operands: Array, update: Update) -> Array:
        """Applies `update(old bytes, operand bytes)` in lane order, and returns the old bytes."""
        old = np.empty((len(addresses), size), np.uint8)
        for region, part, offsets in self._locate("updates", waves, addresses, size):
            self._check_writable(region, waves[part], offsets, size)
            self._check_owner(self._ownership.update, "updates", region, waves[part], offsets, size)
            if (misaligned := addresses[part] % size != 0).any():
                at = first(misaligned)
                raise _violation("unsettled", "updates", region, waves[part][at], offsets[at], size, ", misaligned")
            positions = np.arange(len(addresses))[part]
            for turn in rounds(offsets):
                old[positions[turn]] = found = gather(region.view.memory, offsets[turn], size)
                scatter(region.view.memory, offsets[turn], update(found, operands[positions[turn]]))
        self.bytes_read += old.size
        self.bytes_written += old.size
        return old

    def holds(self, addresses: Array, size: int) -> Array:
        inside = np.zeros(len(addresses), bool)
        for region, part in self._space.regions(addresses):
            if region:
                inside[part] = region.view.holds(addresses[part] - region.base, size)
        return inside

    def check_passed_over(self, waves: Array, addresses: Array, size: int, reason: str) -> None:
        """A GPU may fetch and discard these bytes, which is harmless between a tensor's first byte and its last."""
        if not len(addresses):
            return
        for region, part in self._space.regions(addresses):
            starts = addresses[part]
            offsets, span = (starts - region.base, region.view.size) if region else (starts, 0)
            if (beyond := (offsets < 0) | (offsets > span - size)).any():
                raise self.refuse(int(waves[part][first(beyond)]), int(starts[first(beyond)]), size, reason)

    def refuse(self, wave: int, address: int, size: int, reason: str) -> Violation:
        """The fault for an access whose outcome on a GPU is not settled."""
        region, _ = next(self._space.regions(np.array([address])))
        if region is None:
            return Violation("unsettled", f"the access at {address:#x} {reason}", wave)
        return _violation("unsettled", "the access to", region, wave, address - region.base, size, f" {reason}")

    def _locate(
        self, verb: str, waves: Array, addresses: Array, size: int
    ) -> Iterator[tuple[Region, slice | Array, Array]]:
        if not len(addresses):
            return
        for region, part in self._space.regions(addresses):
            if region is None:
                detail = f"{verb} {size} bytes at {int(addresses[part][0]) % (1 << 64):#x}, which is in no tensor"
                raise Violation("out-of-bounds", detail, int(waves[part][0]))
            view, offsets = region.view, addresses[part] - region.base
            inside = view.holds(offsets, size)
            if not inside.all():
                at = first(~inside)
                where = f", which has shape {view.shape} and spans {view.size} bytes"
                if 0 <= offsets[at] <= view.size - size:
                    where = f", in a gap of that strided view of shape {view.shape}"
                raise _violation("out-of-bounds", verb, region, waves[part][at], offsets[at], size, where)
            yield region, part, offsets

    def _check_writable(self, region: Region, waves: Array, offsets: Array, size: int) -> None:
        for guard in region.guards:
            hit = guard.holds_bytes(offsets + (region.view.start - guard.start), size)
            if hit.any():
                at = first(hit)
                raise _violation("read-only", "writes", region, waves[at], offsets[at], size, ", which are read-only")
        self._written.add(region)

    def _check_owner(
        self,
        check: Callable[[Array, Array, int], tuple[int, int] | None],
        verb: str,
        region: Region,
        waves: Array,
        offsets: Array,
        size: int,
    ) -> None:
        if race := check(self.group_of_wave[waves], offsets + region.view.start, size):
            at, earlier = race
            other = "an atomic" if earlier < 0 else f"workgroup {tuple(self._workgroups[earlier].tolist())}"
            why = f", which {other} writes with nothing to order the two"
            raise _violation("global-race", verb, region, waves[at], offsets[at], size, why)


def _violation(kind: Kind, verb: str, region: Region, wave: int, offset: int, size: int, why: str) -> Violation:
    span = region.byte_range(offset, size)
    return Violation(
        kind, f"{verb} bytes [{span.start}, {span.stop}) of {region.name}{why}", int(wave), region.name, span
    )
