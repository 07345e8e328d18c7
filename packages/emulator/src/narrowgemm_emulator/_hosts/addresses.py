"""Finds the tensor behind a raw address, for launchers and pointer tables that pass only integers."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._machine.views import View, view_of
from .patching import replaced

_SWEEP_EVERY = 1024


class AddressBook:
    """Views can share an address, and then the one whose address was taken last is meant."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[View, Callable[[], Any]]] = {}
        self._notes = 0

    def pin(self, view: View) -> None:
        self._note(view, lambda: view.owner)

    def find(self, address: int) -> View | None:
        exact = [self._entries[address]] if address in self._entries else []
        for view, owner in [*exact, *reversed(self._entries.values())]:
            inside = address == view.pointer or view.start <= address < view.start + view.size
            if inside and _still_there(view, owner()):
                return view
        return None

    def hold(self, address: int) -> View | None:
        """Like `find`, but the result keeps its memory alive."""
        view = self.find(address)
        if view is None:
            return None
        held = copy.copy(view)
        held.owner = self._entries[view.pointer][1]()
        return held

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Notes each CPU tensor whose `data_ptr` is called, without keeping it alive."""
        import torch

        original = torch.Tensor.data_ptr

        def data_ptr(tensor: torch.Tensor) -> int:
            address = original(tensor)
            if address and tensor.device.type == "cpu" and tensor.layout == torch.strided:
                view = view_of(tensor)
                storage, view.owner = weakref.ref(view.owner), None
                self._note(view, storage)
            return address

        with replaced(torch.Tensor, data_ptr=data_ptr):
            yield

    def _note(self, view: View, owner: Callable[[], Any]) -> None:
        self._notes += 1
        if self._notes % _SWEEP_EVERY == 0:
            self._entries = {address: entry for address, entry in self._entries.items() if entry[1]() is not None}
        self._entries.pop(view.pointer, None)
        self._entries[view.pointer] = view, owner


def _still_there(view: View, owner: Any) -> bool:
    """A storage may have been freed, or moved by a resize."""
    if not hasattr(owner, "data_ptr"):
        return owner is not None
    return bool(owner.data_ptr() <= view.start and view.start + view.size <= owner.data_ptr() + owner.nbytes())
