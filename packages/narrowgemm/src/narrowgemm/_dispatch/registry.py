"""The installed kernels and layouts, found through entry points on first use."""

from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING

from narrowgemm_formats import LAYOUTS, Layout

if TYPE_CHECKING:
    from ..backend.records import AnyKernel, Backend


@cache
def _backends() -> "tuple[Backend, ...]":
    named = {point.name: point for point in entry_points(group="narrowgemm.backends")}
    return tuple(named[name].load() for name in sorted(named))


@cache
def kernels() -> "tuple[AnyKernel, ...]":
    """Every installed kernel, highest rank first."""
    found = [kernel for backend in _backends() for kernel in backend.kernels]
    return tuple(sorted(found, key=lambda kernel: -kernel.rank))


def shipped_tables() -> list[Path]:
    return [path for backend in _backends() for path in backend.tables]


def find_layout(name: str) -> Layout:
    if not isinstance(name, str):
        raise TypeError(f"layout is {name!r}; use one of {', '.join(LAYOUTS)}")
    if name in LAYOUTS:
        return LAYOUTS[name]
    for backend in _backends():
        for layout in backend.layouts:
            if layout.name == name:
                return layout
    raise ValueError(f"layout is {name!r}; use one of {', '.join(LAYOUTS)}")
