"""A Triton or Gluon launch as data: it can be run on named tensors, or compiled with no GPU."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from narrowgemm.backend import Tensors

from .arguments import Descriptor, Pointer
from .relaunch import Relaunch, relauncher

__all__ = ["Descriptor", "Launch", "Pointer"]


@dataclass(frozen=True, eq=False)
class Launch:
    """`arguments` lists all of the function's parameters in order, constants included.

    A `Pointer` or `Descriptor` among them must not be nested in a tuple.
    """

    function: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    _handles: dict[int, Relaunch] = field(default_factory=dict, init=False, repr=False)

    def __call__(self, tensors: Tensors) -> None:
        device = next(iter(tensors.values())).get_device()
        relaunch = self._handles.get(device)
        if relaunch is not None:
            relaunch(tensors)
            return
        bound = self._bound(tensors)
        with self._safe_addressing(bound):
            compiled = self.function[self.grid](*bound, **self.options)
        if device >= 0:
            self._handles[device] = relauncher(compiled, (*self.grid, 1, 1)[:3], self.arguments, bound, device)

    def at(self, device: int, stream: int, addresses: Mapping[str, int]) -> Callable[[], object]:
        """The launch on other memory of the same alignment, once it has run on the device."""
        return self._handles[device].at(stream, addresses)

    def compile(self, target: str) -> Any:
        """Triton's `CompiledKernel` for a target that need not be here, with every pointer aligned."""
        pointers = [arg.pointer if isinstance(arg, Descriptor) else arg for arg in self.arguments]
        stand_ins = {arg.name: torch.empty(16, dtype=torch.uint8) for arg in pointers if isinstance(arg, Pointer)}
        bound = self._bound(stand_ins)
        with _absent_card(target), self._safe_addressing(bound):
            return self._compiled(bound)

    def _compiled(self, bound: list[Any]) -> Any:
        return self.function.warmup(*bound, grid=self.grid, **self.options)

    @contextmanager
    def _safe_addressing(self, bound: list[Any]) -> Iterator[None]:
        """Plain pointers in place of buffer descriptors, for an AMD kernel that spills scalar registers.

        Triton 3.9.0 can spill two live descriptors to one place, and then loads from the wrong tensor.
        """
        automatic = triton.runtime.driver.active.get_current_target().backend == "hip" and not self.function.is_gluon()
        if not automatic or re.search(r"sgpr_spill_count:\s+0\b", self._compiled(bound).asm.get("amdgcn", "")):
            yield
            return
        with triton.knobs.amd.scope():
            triton.knobs.amd.use_buffer_ops = False
            yield

    def _bound(self, tensors: Tensors) -> list[Any]:
        return [arg.bind(tensors) if isinstance(arg, Pointer | Descriptor) else arg for arg in self.arguments]


@dataclass(frozen=True)
class _OfflineDriver:
    target: str

    def get_current_target(self) -> Any:
        if self.target.startswith("sm"):
            return GPUTarget("cuda", int(self.target[2:]), 32)
        return GPUTarget("hip", self.target, 64 if self.target.startswith("gfx9") else 32)

    def get_current_device(self) -> str:
        return self.target

    def get_current_stream(self, device: object = None) -> int:
        return 0


@contextmanager
def _absent_card(target: str) -> Iterator[None]:
    drivers = triton.runtime.driver
    previous = drivers._active
    drivers.set_active(_OfflineDriver(target))
    try:
        yield
    finally:
        drivers.set_active(previous)
