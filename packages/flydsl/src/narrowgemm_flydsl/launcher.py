"""A FlyDSL launch as data: it can be run on named tensors, or compiled to assembly with no GPU and no ROCm."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch
from flydsl.compiler import jit_function

from narrowgemm.backend import Tensors

# FlyDSL loads a kernel on the device that is current at its first launch, so each device has its own handle.
_handles: dict[tuple[Hashable, ...], Any] = {}
_compiling = threading.Lock()


@contextmanager
def _compiling_for(target: str) -> Iterator[None]:
    """FlyDSL takes its target from the environment, or else from the machine's first card."""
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


@dataclass(frozen=True, eq=False)
class Launch:
    """`build(variant)` is a jit function of the addresses of `tensors`, then `arguments`, then a stream.

    A tensor named None is not used. FlyDSL keeps compiled kernels on disk, by their traced code, target and compiler.
    """

    target: str
    build: Callable[[Any], Any]
    variant: Hashable
    tensors: tuple[str | None, ...]
    arguments: tuple[Any, ...]
    _ready: dict[torch.device, Any] = field(default_factory=dict, init=False, repr=False)

    def __call__(self, tensors: Tensors) -> None:
        device = tensors["out"].device
        addresses = [tensors[name].data_ptr() if name else 0 for name in self.tensors]
        stream = torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0
        handle = self._ready.get(device)
        if handle is None:
            handle = self._ready[device] = self._handle(device)
        handle(*addresses, *self.arguments, stream)

    def _placeholders(self) -> tuple[Any, ...]:
        """With null pointers FlyDSL compiles and does not launch."""
        return (*(flyc.from_c_void_p(fx.Uint8, None) for _ in self.tensors), *self.arguments, fx.Stream(None))

    def _handle(self, device: torch.device) -> Any:
        key = self.target, self.variant, device
        if key not in _handles:
            with _compiling_for(self.target):
                _handles.setdefault(key, flyc.compile(self.build(self.variant), *self._placeholders()))
        return _handles[key]

    def assembly(self) -> str:
        """FlyDSL's own pipeline, stopped short of the linker. That takes private parts of the pinned version."""
        function = self.build(self.variant)
        function._ensure_sig()
        with _compiling_for(self.target), jit_function._create_mlir_context() as context:
            bound = function._sig.bind(*self._placeholders())
            module = function._trace(context, function._sig, bound, None, execute=False).module
            compiler = jit_function.MlirCompiler
            text, config = compiler.prepare(module, backend=flyc.get_backend(), compile_hints=function.compile_hints)
            config.fragments[-1] = "gpu-module-to-binary{format=isa}"
            return str(jit_function._extract_isa_text(str(compiler.compile(text, func_name="", config=config))))
