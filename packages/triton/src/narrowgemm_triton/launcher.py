"""A Triton or Gluon launch as data: it can be run on named tensors, or compiled with no GPU.

A launch belongs to one problem, which fixes every size, stride and alignment. So it finds its compiled kernel once
for each device, and after that needs only addresses.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from narrowgemm.backend import Tensors

from . import triton_internals
from .arguments import Address, Descriptor, Pointer, substitute
from .cuda_driver import CudaKernel, CudaLaunch

__all__ = ["Descriptor", "Launch", "Pointer"]

_DEFAULT_OPTIONS = {"enable_fp_fusion": True}  # Triton's own default depends on its version

AtAddresses = Callable[[int, Mapping[str, int]], Callable[[], object]]


class _Loaded(NamedTuple):
    """`direct` is None where the kernel goes through Triton's launcher."""

    compiled: Any
    direct: CudaKernel | None


_loaded: dict[Hashable, _Loaded] = {}


def _specialization(argument: Any, flattened: list[Any], by_value: bool = True) -> Hashable:
    """All that Triton may specialize a run-time argument on, but for its tensor. The leaves go into `flattened`.

    `by_value` is false for a parameter that is listed in `do_not_specialize`.
    """
    if isinstance(argument, tuple):
        return type(argument), *[_specialization(part, flattened) for part in argument]
    flattened.append(argument)
    kind: Any = type(argument)
    if kind is int:
        return by_value and (argument == 1, argument % 16 == 0), -(1 << 31) <= argument < 1 << 31, argument < 1 << 63
    if kind is Pointer:
        return argument.dtype, argument.offset % 16
    if kind is Descriptor:
        return argument.kind, argument.pointer.dtype, argument.block, argument.layout
    return kind, None if kind is float else argument


def _placement(tensor: torch.Tensor) -> Hashable:
    """What Triton specializes a pointer on. On AMD, memory below 2 GiB is read through buffer descriptors."""
    return tensor.data_ptr() % 16, torch.version.hip and tensor.untyped_storage().size() < 1 << 31


@dataclass(frozen=True, eq=False)
class Launch:
    """`arguments` lists all of the function's parameters in order, constants included. Tuples may hold pointers.

    With `cluster` (NVIDIA only), the first axis of `grid` counts clusters of that many blocks. The kernel is compiled
    for one block, and reaches the others through inline PTX.
    """

    function: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    cluster: int = 1
    _ready: dict[int, AtAddresses] = field(default_factory=dict, init=False, repr=False)

    def __call__(self, tensors: Tensors) -> None:
        device = next(iter(tensors.values())).get_device()
        if device < 0:  # emulated: the emulator checks each access against the tensor that it was given
            arguments = self._bound(tensors)
            compiled = self._compiled(arguments)
            self._require_plain()
            self._ready[device] = self._through_triton(compiled)
            triton_internals.triton_launch(compiled, self._grid, 0, arguments)()
            return
        at = self._ready.get(device) or self.load(device, tensors)
        at(triton_internals.current_stream(device), {name: tensor.data_ptr() for name, tensor in tensors.items()})()

    def at(self, device: int, stream: int, addresses: Mapping[str, int]) -> Callable[[], object]:
        """The launch on other memory of the same alignment, once it has run on the device."""
        return self._ready[device](stream, addresses)

    def load(self, device: int, tensors: Tensors) -> AtAddresses:
        """Find or compile the kernel for the current device, without running it."""
        code, flattened = self._code()
        placements = [_placement(tensors[leaf.name]) for leaf in flattened if type(leaf) is Pointer]
        key = (code, device, *placements)
        loaded = _loaded.get(key)
        if loaded is None:
            compiled = self._compiled(self._bound(tensors))
            loaded = _loaded.get((compiled, device))  # our key tells more launches apart than Triton's
            if loaded is None:
                binary = triton_internals.cuda_binary(self.function, compiled)
                loaded = _loaded[compiled, device] = _Loaded(compiled, binary and CudaKernel(binary, device))
            _loaded[key] = loaded
        if loaded.direct is None:
            self._require_plain()
            self._ready[device] = self._through_triton(loaded.compiled)
        else:
            self._ready[device] = CudaLaunch(loaded.direct, self._grid, self.cluster, flattened).at
        return self._ready[device]

    def compile(self, target: str) -> Any:
        """Triton's `CompiledKernel` for a target that need not be here, with every tensor aligned."""
        memory = torch.empty(32, dtype=torch.uint8)
        with triton_internals.absent_gpu(target):
            return self._compiled(
                substitute(self.arguments, lambda pointer: memory[pointer.offset % 16 :][:16].view(pointer.dtype))
            )

    @property
    def code_key(self) -> Hashable:
        """Launches that share it run the same code on like tensors, so `warm_up` compiles only one of them."""
        return self._code()[0]

    @property
    def _grid(self) -> tuple[int, ...]:
        return (*self.grid, 1, 1)[:3]

    def _code(self) -> tuple[Hashable, list[Any]]:
        """`code_key`, and the run-time arguments with their tuples flattened."""
        flattened: list[Any] = []
        declared = triton_internals.declared_parameters(self.function)
        parts = [
            argument if constant else _specialization(argument, flattened, by_value)
            for argument, (constant, by_value) in zip(self.arguments, declared, strict=True)
        ]
        return (self.function, *self.options.items(), *parts), flattened

    def _bound(self, tensors: Tensors) -> Sequence[Any]:
        return [substitute(argument, lambda pointer: pointer.bind(tensors)) for argument in self.arguments]

    def _compiled(self, arguments: Sequence[Any]) -> Any:
        return triton_internals.compile_kernel(self.function, arguments, {**_DEFAULT_OPTIONS, **self.options})

    def _require_plain(self) -> None:
        boxed = any(type(leaf) is Descriptor and leaf.box_rows is not None for leaf in self._code()[1])
        if boxed or self.cluster != 1:
            reason = triton_internals.untested() or "they need an NVIDIA GPU, and no scratch or instrumentation"
            raise RuntimeError(f"{self.function.__name__} cannot be launched with its boxes and clusters: {reason}")

    def _through_triton(self, compiled: Any) -> AtAddresses:
        grid, arguments = self._grid, self.arguments

        def at(stream: int, addresses: Mapping[str, int]) -> Callable[[], object]:
            def resolve(pointer: Pointer) -> Address:
                return Address(addresses[pointer.name] + pointer.offset, pointer.dtype)

            bound = [
                resolve(argument).value if type(argument) is Pointer else substitute(argument, resolve)
                for argument in arguments
            ]
            return triton_internals.triton_launch(compiled, grid, stream, bound)

        return at
