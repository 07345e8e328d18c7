"""Unaligned gathers and scatters, which move each access as one item and not byte by byte."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _windows(flat: Array, length: int) -> Array:
    return np.ndarray((max(flat.size - length + 1, 0),), f"V{length * flat.itemsize}", flat, 0, (flat.itemsize,))


def gather(flat: Array, starts: Array, length: int) -> Array:
    """Row i is `flat[starts[i] : starts[i] + length]`."""
    return _windows(flat, length)[starts].view(flat.dtype).reshape(-1, length)


def scatter(flat: Array, starts: Array, rows: Array) -> None:
    windows = _windows(flat, rows.shape[1])
    windows[starts] = np.ascontiguousarray(rows).view(windows.dtype)[:, 0]


def first(mask: Array) -> int:
    """The first row that holds a true value."""
    return int(mask.reshape(len(mask), -1).any(axis=1).argmax())


def rounds(addresses: Array) -> list[Array]:
    """Indices in groups that repeat no address, so that atomics on one address apply in turn."""
    order = np.argsort(addresses, kind="stable")
    ordered = addresses[order]
    turn = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])
