"""A FlyDSL launch as data: it can be run on named tensors, or compiled to assembly with no GPU and no ROCm."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import flydsl.compiler as flyc
import flydsl.expr as fx

from narrowgemm._dispatch import torch_internals
from narrowgemm.backend import Tensors

from . import flydsl_internals

# FlyDSL loads a kernel on the device that is current at its first launch, so each device has its own handle.
_handles: dict[tuple[Hashable, ...], Any] = {}
_compiling = threading.Lock()


@contextmanager
def _compiling_for(target: str) -> Iterator[None]:
    """FlyDSL takes its target from the environment, or else from the machine's first GPU."""
    with _compiling:
        before = {name: os.environ.get(name) for name in ("FLYDSL_GPU_ARCH", "ARCH")}
        os.environ.update(dict.fromkeys(before, target))
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


class Pointer(NamedTuple):
    """The address of the tensor of this name, and some bytes more."""

    name: str
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Launch:
    """`build(variant)` is a jit function of `pointers`, then `arguments`, then a stream. None is a null pointer.

    FlyDSL keeps compiled kernels on disk, for later processes.
    """

    target: str
    build: Callable[[Any], Any]
    variant: Hashable
    pointers: tuple[Pointer | None, ...]
    arguments: tuple[Any, ...]
    _ready: dict[int, Any] = field(default_factory=dict, init=False, repr=False)

    def __call__(self, tensors: Tensors) -> None:
        device = tensors["out"].get_device()  # negative when emulated
        if device not in self._ready:
            key = self.code_key, device
            self._ready[device] = _handles.get(key) or _handles.setdefault(key, self.compile(self.target))
        addresses = {pointer.name: tensors[pointer.name].data_ptr() for pointer in self.pointers if pointer}
        self.at(device, torch_internals.current_stream(device) if device >= 0 else 0, addresses)()

    def at(self, device: int, stream: int, addresses: Mapping[str, int]) -> Callable[[], object]:
        """The launch on other memory of the same alignment, once it has run on the device."""
        pointers = [addresses[pointer.name] + pointer.offset if pointer else 0 for pointer in self.pointers]
        launch = partial(self._ready[device], *pointers, *self.arguments, stream)
        return launch if device < 0 else partial(self._checked, device, launch, flydsl_internals.hip_runtime())

    @property
    def code_key(self) -> Hashable:
        """Launches that share it run the same code."""
        return self.target, self.variant

    def compile(self, target: str) -> Any:
        """FlyDSL's handle. Making it fills the cache on disk and touches no GPU."""
        with _compiling_for(target):
            return flyc.compile(self._function(), *self._placeholders())

    def assembly(self) -> str:
        with _compiling_for(self.target):
            return flydsl_internals.assembly(self._function(), self._placeholders())

    def _checked(self, device: int, launch: Callable[[], object], hip: Any) -> None:
        """When HIP refuses to load or launch a kernel, FlyDSL only prints a line."""
        launch()
        if error := hip.hipGetLastError():
            raise RuntimeError(
                f"a FlyDSL kernel was not launched on device {device}, so its output is not written: "
                f"HIP reports {hip.hipGetErrorName(error).decode()} ({error})"
            )

    def _function(self) -> Any:
        return flydsl_internals.identified(self.build(self.variant), self.variant)

    def _placeholders(self) -> tuple[Any, ...]:
        """With null pointers FlyDSL compiles and does not launch."""
        return (*(flyc.from_c_void_p(fx.Uint8, None) for _ in self.pointers), *self.arguments, fx.Stream(None))
