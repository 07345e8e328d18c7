"""What the caller has forced, and the target that follows from it."""

import sys
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from ..backend.targets import COMPUTE_UNITS, Target, device_target
from .registry import kernels

BACKENDS = ("reference", "triton", "gluon", "flydsl")


class Settings(NamedTuple):
    target: str | None = None
    backend: str | None = None
    kernel: str | None = None
    config: Hashable = None
    emulated: str | None = None

    def target_for(self, device: torch.device) -> Target:
        present, name = device_target(device), self.target or self.emulated
        return present if name in (None, present.name) else Target.named(name)


_UNFORCED = Settings()
_forced = ContextVar("narrowgemm_settings", default=_UNFORCED)


def emulator() -> Any:
    """The emulator's module if the program has imported it; otherwise nothing can be emulating."""
    return sys.modules.get("narrowgemm_emulator")


def current_settings() -> Settings:
    module = emulator()
    emulated = module.active_target() if module else None
    return _forced.get()._replace(emulated=emulated) if emulated else _forced.get()


@contextmanager
def _changed(**fields: Any) -> Iterator[None]:
    token = _forced.set(_forced.get()._replace(**fields))
    try:
        yield
    finally:
        _forced.reset(token)


def use(target: str | None = None, backend: str | None = None) -> AbstractContextManager[None]:
    """Force a target, a back end or both inside a `with` block. None keeps an enclosing block's choice."""
    if target not in (None, *COMPUTE_UNITS):
        raise ValueError(f"target is {target!r}; use one of {', '.join(COMPUTE_UNITS)}")
    if backend not in (None, *BACKENDS) and all(kernel.backend != backend for kernel in kernels()):
        raise ValueError(f"backend is {backend!r}; use one of {', '.join(BACKENDS)}")
    return _changed(**{name: value for name, value in (("target", target), ("backend", backend)) if value})


def pin(kernel: str, config: Hashable = None) -> AbstractContextManager[None]:
    """Force one kernel, and optionally one of its configs, on the calls of its kind."""
    names = [record.name for record in kernels()]
    if kernel not in names:
        raise ValueError(f"kernel is {kernel!r}; use one of {', '.join(names)}")
    return _changed(kernel=kernel, config=config)
