"""Runs assembly text with no compiler."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._assembly import read_kernel
from ._machine.address_space import AddressSpace
from ._machine.dispatch import Request, dispatch
from ._machine.views import view_of
from ._records import Launch, Limits, Triple, Workgroups
from ._session import read_only_views
from ._targets import target_named


def run_assembly(
    target: str,
    assembly: str,
    arguments: Mapping[str, Any],
    *,
    grid: int | Sequence[int] = 1,
    block: int | Sequence[int] | None = None,
    lds_bytes: int = 0,
    name: str | None = None,
    workgroups: Workgroups = None,
    limits: Limits | None = None,
) -> Launch:
    """Execute a compiler's output, or bare instructions, on numpy arrays in place.

    `arguments` names the kernel's parameters in order: an array or CPU tensor for a pointer, None for a null
    pointer, and a numpy scalar or bytes for a value. `block` defaults to one wave, and `lds_bytes` is dynamic LDS.
    `name` picks among several kernels in one text.
    """
    architecture = target_named(target)
    space = AddressSpace(read_only_views())
    packed = [_pack(key, value, space) for key, value in arguments.items()]
    sizes = _triple("grid", grid), _triple("block", architecture.lanes if block is None else block)
    kernel = read_kernel(assembly, name)
    return dispatch(Request(architecture, kernel, packed, *sizes, lds_bytes, workgroups, limits or Limits()), space)


def _pack(name: str, value: Any, space: AddressSpace) -> bytes:
    if isinstance(value, np.generic):
        return value.tobytes()
    if isinstance(value, bytes):
        return value
    if isinstance(value, int | float):
        raise TypeError(f"{name} is a Python {type(value).__name__}, which has no size; use one such as numpy.int32")
    return (0 if value is None else space.place(name, view_of(value))).to_bytes(8, "little")


def _triple(name: str, sizes: int | Sequence[int]) -> Triple:
    given = [int(size) for size in np.atleast_1d(sizes)]
    if not 1 <= len(given) <= 3:
        raise ValueError(f"{name} is {sizes!r}; give one to three sizes")
    x, y, z = [*given, 1, 1][:3]
    return x, y, z
