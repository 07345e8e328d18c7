"""Launching a compiled kernel again, without Triton's per-call specialization.

That is sound because a plan belongs to one problem, which fixes every size, stride and alignment.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import triton

from narrowgemm.backend import Tensors

from .arguments import Descriptor, Pointer

_CACHED_ADDRESSES = 512


class _Call:
    """A function, its fixed arguments, and how to make each of the others from a tensor's address."""

    def __init__(self, function: Callable[..., object], device: int) -> None:
        self.function, self.device = function, device
        self.arguments: list[Any] = []
        self.makers: list[tuple[int, str, Callable[[int], Any]]] = []
        self.stream_index: int | None = None

    def add(self, argument: Any, describe: Callable[[int], Any] | None = None) -> None:
        index = len(self.arguments)
        if isinstance(argument, Pointer):
            self.makers.append((index, argument.name, argument.offset.__add__))
        elif describe is not None:
            self.makers.append((index, argument.pointer.name, lru_cache(_CACHED_ADDRESSES)(describe)))
        self.arguments.append(argument)


class Relaunch:
    """torch's allocator hands out the same few addresses again and again, so whole argument lists are kept."""

    def __init__(self, call: _Call) -> None:
        self._names = names = list(dict.fromkeys(name for _, name, _ in call.makers))
        self._device, self._takes_stream = call.device, call.stream_index is not None
        makers = [(index, names.index(name), make) for index, name, make in call.makers]

        @lru_cache(_CACHED_ADDRESSES)
        def bound(stream: int | None, *addresses: int) -> Callable[[], object]:
            arguments = call.arguments.copy()
            for index, position, make in makers:
                arguments[index] = make(addresses[position])
            if call.stream_index is not None:
                arguments[call.stream_index] = stream
            return partial(call.function, *arguments)

        self._bound = bound

    def __call__(self, tensors: Tensors) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device) if self._takes_stream else None
        self._bound(stream, *[tensors[name].data_ptr() for name in self._names])()

    def at(self, stream: int, addresses: Mapping[str, int]) -> Callable[[], object]:
        return self._bound(stream, *[addresses[name] for name in self._names])


def _describer(bound: Any) -> Callable[[int], Any]:
    """From an address to a copy of a bound descriptor that starts there, and keeps no tensor alive."""
    kind, dtype, fields = type(bound), bound.base.dtype, vars(bound) | {"base": None}

    def describe(address: int) -> Any:
        descriptor = object.__new__(kind)
        vars(descriptor).update(fields, base=SimpleNamespace(dtype=dtype, data_ptr=lambda: address))
        return descriptor

    return describe


def _through_handle(
    compiled: Any, grid: Sequence[int], arguments: Sequence[Any], bound: Sequence[Any], device: int
) -> _Call:
    call = _Call(compiled[tuple(grid)], device)
    for argument, value in zip(arguments, bound, strict=True):
        call.add(argument, _describer(value) if isinstance(argument, Descriptor) else None)
    return call


def _encoded(describe: Callable[[int], Any], metadata: Any, address: int) -> Any:
    from triton.backends.nvidia.driver import make_tensordesc_arg

    return make_tensordesc_arg(describe(address), metadata)[0]


def _through_stub(
    compiled: Any, grid: Sequence[int], arguments: Sequence[Any], bound: Sequence[Any], device: int
) -> _Call:
    """Triton 3.6's C stub itself. Its Python wrappers encode every TMA descriptor anew, at twice a launch's cost."""
    launcher, metadata = compiled.run, iter(compiled.metadata.tensordesc_meta or ())
    described = any(isinstance(argument, Descriptor) for argument in arguments)
    call = _Call(
        inspect.getclosurevars(launcher.launch).nonlocals["launcher"] if described else launcher.launch, device
    )
    flags, no_scratch, no_hooks = (launcher.launch_cooperative_grid, launcher.launch_pdl), (None,) * 2, (None,) * 3
    call.arguments = [*grid, None, compiled.function, *flags, *no_scratch, compiled.packed_metadata, *no_hooks]
    call.stream_index = len(grid)
    for argument, value in zip(arguments, bound, strict=True):
        if isinstance(argument, Descriptor):
            call.add(argument, partial(_encoded, _describer(value), next(metadata)))
            call.arguments += [*argument.shape, *argument.strides]
        else:
            call.add(argument)
    return call


def relauncher(
    compiled: Any, grid: Sequence[int], arguments: Sequence[Any], bound: Sequence[Any], device: int
) -> Relaunch:
    """`arguments` are a launch's, and `bound` is what they were on its first call."""
    known_stub = triton.__version__.startswith("3.6.") and compiled.metadata.target.backend == "cuda"
    direct = known_stub and not compiled.metadata.global_scratch_size and not compiled.metadata.profile_scratch_size
    return Relaunch((_through_stub if direct else _through_handle)(compiled, grid, arguments, bound, device))
