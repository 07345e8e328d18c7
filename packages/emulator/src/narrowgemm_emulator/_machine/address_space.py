"""Where a kernel sees its tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .arrays import Array
from .views import View

# Tensors lie so far apart that no 32-bit offset, scaled by an element size, leads from one into another.
_SLOT_BITS = 38
_MARGIN = 1 << 36
_SLOTS = 256


@dataclass(eq=False)
class Region:
    """`base` is the kernel's address of `view.start`. `guards` are the read-only views that overlap it."""

    name: str
    view: View
    base: int
    guards: list[View]

    def byte_range(self, offset: int, size: int) -> range:
        begin = int(offset) + self.view.start - self.view.pointer
        return range(begin, begin + size)


class AddressSpace:
    """`find` gives the tensor behind a host address, for pointers that a kernel reads from memory."""

    def __init__(self, read_only: Sequence[View], find: Callable[[int], View | None] = lambda _: None) -> None:
        self._read_only, self._find = read_only, find
        self._placed: list[Region] = []
        self._found: dict[View, Region] = {}

    def place(self, name: str, view: View) -> int:
        """The kernel's address for the tensor's first element, as well aligned as the host's."""
        if len(self._placed) + 1 >= _SLOTS:
            raise ValueError(f"{name} is one tensor too many; a launch can take {_SLOTS - 3}")
        base = ((len(self._placed) + 1) << _SLOT_BITS) + _MARGIN + view.start % 4096
        self._placed.append(self._region(name, view, base))
        return base + view.pointer - view.start

    def regions(self, addresses: Array) -> Iterator[tuple[Region | None, slice | Array]]:
        """Each region that the addresses point at or near, with the positions of those that do."""
        slots = addresses >> _SLOT_BITS
        if slots.min() == slots.max() and 0 < slots[0] <= len(self._placed):
            yield self._placed[slots[0] - 1], slice(None)
            return
        left = np.arange(len(addresses))
        while len(left):
            slot, address = int(slots[left[0]]), int(addresses[left[0]])
            region: Region | None = None
            if 0 < slot <= len(self._placed):
                region, here = self._placed[slot - 1], slots[left] == slot
            elif view := self._find(address):
                region = self._found.setdefault(
                    view, self._region(f"the tensor at {view.pointer:#x}", view, view.start)
                )
                here = view.holds(addresses[left] - view.start, 1) | (addresses[left] == address)
            else:
                here = addresses[left] == address
            yield region, left[here]
            left = left[~here]

    def _region(self, name: str, view: View, base: int) -> Region:
        guards = [guard for guard in self._read_only if guard.overlaps(view)]
        return Region(name, view, base, guards if view.writable else [view])
