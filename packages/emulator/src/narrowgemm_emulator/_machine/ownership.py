"""Remembers which workgroup last wrote each global byte."""

import numpy as np

from .arrays import Array

_PAGE_BITS = 12


class Stamps:
    """One number per granule of host memory, 0 until it is set.

    Pages exist only where something was set, and a granule is as large as every access so far allows, so the size
    follows the bytes written and not the tensors.
    """

    def __init__(self) -> None:
        self._granule = 16
        self._rows: dict[int, int] = {}
        self._pages: Array = np.zeros((2, (1 << _PAGE_BITS) // self._granule), np.uint32)  # row 0 stays empty

    def get(self, addresses: Array, size: int) -> Array:
        cells = self.cells(addresses, size, create=False)
        return self[cells]

    def __getitem__(self, cells: Array) -> Array:
        return self._pages.reshape(-1)[cells]

    def __setitem__(self, cells: Array, stamps: Array | int) -> None:
        self._pages.reshape(-1)[cells] = stamps

    def cells(self, addresses: Array, size: int, *, create: bool) -> Array:
        """The indices, [access, granule], that cover each access. They hold until the next call."""
        alignment = int(np.bitwise_or.reduce(addresses)) | size
        granule = min(alignment & -alignment, self._granule)
        if create and granule < self._granule:
            self._pages, self._granule = self._pages.repeat(self._granule // granule, axis=1), granule
        covered = addresses[:, None] + np.arange(0, size, granule)
        pages = (covered >> _PAGE_BITS).reshape(-1)
        changes = np.flatnonzero(np.diff(pages, prepend=-1))
        distinct, which = np.unique(pages[changes], return_inverse=True)
        known = self._rows
        rows = [known.setdefault(page, len(known) + 1) if create else known.get(page, 0) for page in distinct.tolist()]
        if len(known) >= len(self._pages):
            grown = np.zeros((len(known) * 2, self._pages.shape[1]), np.uint32)
            grown[: len(self._pages)] = self._pages
            self._pages = grown
        row = np.array(rows)[which].repeat(np.diff(changes, append=len(pages))).reshape(covered.shape)
        cells: Array = row * self._pages.shape[1] + (covered & ((1 << _PAGE_BITS) - 1)) // self._granule
        return cells


class Ownership:
    """Finds accesses to bytes that another workgroup of the launch wrote.

    A write is handed over once its workgroup has gone on to release, and only to workgroups that have acquired. An
    atomic does both, as in a lock or an arrival counter; a flag is a coherent store and a coherent load. A stamp stands
    for one workgroup between two of its releases.
    """

    _ATOMIC = 1

    def __init__(self, workgroups: int) -> None:
        self._stamps = Stamps()
        self._current = np.arange(2, workgroups + 2, dtype=np.uint32)
        self._writer: Array = np.arange(-2, workgroups)
        self._used = workgroups + 2
        self._wrote = np.zeros(workgroups, bool)
        self._synchronised = np.zeros(workgroups, bool)

    def read(self, groups: Array, addresses: Array, size: int) -> tuple[int, int] | None:
        """The first racing access and the workgroup that it conflicts with, which is negative for an atomic."""
        return self._conflict(groups, self._stamps.get(addresses, size))

    def write(self, groups: Array, addresses: Array, size: int) -> tuple[int, int] | None:
        cells = self._stamps.cells(addresses, size, create=True)
        earlier = self._conflict(groups, self._stamps[cells])
        self._stamps[cells] = self._current[groups][:, None]
        self._wrote[groups] = True
        return earlier or self._conflict(groups, self._stamps[cells])

    def update(self, groups: Array, addresses: Array, size: int) -> tuple[int, int] | None:
        cells = self._stamps.cells(addresses, size, create=True)
        stamps = self._stamps[cells]
        conflict = self._conflict(groups, np.where(stamps == self._ATOMIC, 0, stamps))
        self._stamps[cells] = self._ATOMIC
        self.acquire(groups)
        self.release(groups)
        return conflict

    def acquire(self, groups: Array) -> None:
        self._synchronised[groups] = True

    def release(self, groups: Array) -> None:
        renewed = np.unique(groups[self._wrote[groups]])
        if self._used + len(renewed) > len(self._writer):
            self._writer = np.resize(self._writer, 2 * len(self._writer))
        self._current[renewed] = fresh = self._used + np.arange(len(renewed))
        self._writer[fresh], self._wrote[renewed] = renewed, False
        self._used += len(renewed)

    def _conflict(self, groups: Array, stamps: Array) -> tuple[int, int] | None:
        access, granule = np.nonzero((stamps != 0) & (stamps != self._current[groups][:, None]))
        stamp, group = stamps[access, granule], groups[access]
        writer = self._writer[stamp]
        handed_over = (self._current[writer] != stamp) & self._synchronised[group]
        racing = np.flatnonzero((writer != group) & ~handed_over)
        return (int(access[racing[0]]), int(writer[racing[0]])) if len(racing) else None
