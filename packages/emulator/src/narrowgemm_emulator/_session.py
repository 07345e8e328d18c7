"""The `emulate` block, and the marks that apply to launches inside it."""

import importlib
import importlib.util
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from ._assembly import Kernel
from ._hosts.addresses import AddressBook
from ._machine.address_space import AddressSpace
from ._machine.dispatch import Request, dispatch
from ._machine.views import View, view_of
from ._records import Launch, Limits, Triple, Workgroups
from ._targets import Target, target_named

_COMPILERS = ("triton", "flydsl")

# The hooks are process-wide, so the innermost block is too, and one thread at a time may open blocks.
_sessions: list["Session"] = []
_opening = threading.RLock()
_read_only: ContextVar[tuple[View, ...]] = ContextVar("narrowgemm_emulator_read_only", default=())


class Run:
    """One `emulate` block. `launches` lists the launches that have finished in it, in order."""

    def __init__(self, target: str, addresses: AddressBook) -> None:
        self.target = target
        self.launches: list[Launch] = []
        self._addresses = addresses

    def register(self, *tensors: Any) -> None:
        """Make tensors reachable through raw addresses that were taken before the block."""
        for tensor in tensors:
            self._addresses.pin(view_of(tensor))


class Session:
    """What the compilers' hooks need from the block."""

    def __init__(self, target: Target, workgroups: Workgroups, limits: Limits) -> None:
        self.target, self.workgroups, self.limits = target, workgroups, limits
        self.addresses = AddressBook()
        self.run = Run(target.name, self.addresses)

    def address_space(self) -> AddressSpace:
        return AddressSpace(read_only_views(), self.addresses.find)

    def launch(
        self, kernel: Kernel, arguments: list[bytes], space: AddressSpace, grid: Triple, block: Triple, lds_bytes: int
    ) -> None:
        request = Request(self.target, kernel, arguments, grid, block, lds_bytes, self.workgroups, self.limits)
        self.run.launches.append(dispatch(request, space))


def current_session() -> Session | None:
    return _sessions[-1] if _sessions else None


def session_for(target: str, name: str) -> Session:
    """Compiled handles outlive their block, so each launch asks again."""
    session = current_session()
    if session is None or session.target.name != target:
        raise RuntimeError(f"{name} was compiled inside emulate({target!r}) and can only run inside such a block")
    return session


def read_only_views() -> tuple[View, ...]:
    return _read_only.get()


def active_target() -> str | None:
    """The target of the innermost `emulate` block, or None outside one."""
    return _sessions[-1].target.name if _sessions else None


@contextmanager
def read_only(*tensors: Any) -> Iterator[None]:
    """Make a write to any byte of these tensors or arrays a `Fault`, through whichever view it comes."""
    token = _read_only.set((*_read_only.get(), *map(view_of, tensors)))
    try:
        yield
    finally:
        _read_only.reset(token)


@contextmanager
def emulate(target: str, *, workgroups: Workgroups = None, limits: Limits | None = None) -> Iterator[Run]:
    """Compile every Triton, Gluon and FlyDSL launch in the block for `target`, and execute it on CPU tensors.

    `workgroups` restricts each launch to some of its grid. It lists flat indices or (x, y, z) tuples, where negative
    numbers count from the end, or it is a function from a kernel's name and grid to such a list or None.
    """
    session = Session(target_named(target), workgroups, limits or Limits())
    compilers = [name for name in _COMPILERS if importlib.util.find_spec(name)]
    if not compilers:
        raise ModuleNotFoundError(
            "emulate needs triton or flydsl, and neither is installed; "
            "install narrowgemm-emulator with its [triton] or [flydsl] extra"
        )
    if not _opening.acquire(blocking=False):
        raise RuntimeError("another thread is inside emulate, whose hooks are process-wide; use one process for each")
    with ExitStack() as undo:
        undo.callback(_opening.release)
        undo.enter_context(session.addresses.recording())
        for name in compilers:
            undo.enter_context(importlib.import_module(f"._hosts.{name}_host", __package__).intercept(session))
        _sessions.append(session)
        undo.callback(_sessions.pop)
        yield session.run
