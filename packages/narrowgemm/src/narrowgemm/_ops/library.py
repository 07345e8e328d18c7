"""The one way of a call: from its flat arguments to a ready program, or to the `torch.library` op that tracing records.

A call's arguments are a tuple of tensors and a tuple of options. They are the op's arguments too, and with the
tensors' shapes, strides, types, devices and alignments they are the key to its program.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.compiler import is_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]

from .._dispatch.aliasing import check_apart, check_distinct_elements
from .._dispatch.cache import launches
from .._dispatch.program import Program, warned
from .._dispatch.running import ReadyProgram
from .._dispatch.settings import Settings, current_settings
from .._dispatch.tables import forget_tables
from .._dispatch.torch_internals import func_is_active, in_dispatch_mode, in_forward_ad
from ..backend.operands import ALIGNMENT, View
from .autograd import refuse_tangents, refuse_wrappers

Tensors = tuple[torch.Tensor | None, ...]
Options = tuple[Any, ...]
Results = Sequence[torch.Tensor]

_REAL = (torch.Tensor, torch.nn.Parameter)
_LIBRARY = torch.library.Library("narrowgemm", "DEF")


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Call(Protocol):
    """A public call's arguments as a record."""

    def check(self) -> dict[str, Result]:
        """Raise for bad arguments, and give what the call allocates. It reads no strides or values, so it traces."""

    def describe(self, program: Program) -> None:
        """Add its steps to a program that has its results, or set the detour."""


def is_traced(*tensors: torch.Tensor | None) -> bool:
    """Whether the call must be an op: a tracer is at work, or a tensor only stands for a real one."""
    if is_compiling() or in_dispatch_mode() or is_tracing():
        return True
    for tensor in tensors:  # noqa: SIM110 (a generator would cost every call a microsecond)
        if tensor is not None and (type(tensor) not in _REAL or tensor.is_meta):
            return True
    return False


def program_of(call: Call, device: torch.device, settings: Settings) -> Program:
    results = {name: View.dense(dtype, shape, ()) for name, (shape, dtype) in call.check().items()}
    program = Program(settings, device, results)
    call.describe(program)
    return program


def forget_calls() -> None:
    """Make the next calls choose anew, from the tuned tables as they are now."""
    forget_tables()
    launches.clear()
    warned.clear()


class Op:
    """`tensors` names them, and `options` is their part of the schema. `parse` makes the record of both.

    The op overwrites the tensors named in `overwrites`, and returns `results` new ones.
    """

    def __init__(
        self,
        name: str,
        tensors: Sequence[str],
        options: str,
        parse: Callable[[Tensors, Options], Call],
        *,
        results: int,
        overwrites: Sequence[str] = (),
    ) -> None:
        self._name, self._names, self._parse, self._overwrites = name, tuple(tensors), parse, overwrites
        self._lists = [index for index, option in enumerate(options.split(", ")) if "[]" in option]
        kinds = {tensor: f"Tensor(a{index}!)" for index, tensor in enumerate(overwrites)}
        listed = ", ".join(f"{kinds.get(tensor, 'Tensor?')} {tensor}" for tensor in tensors)
        returned = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        _LIBRARY.define(f"{name}({listed}, {options}) -> {returned}", tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, self._implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"narrowgemm::{name}", self._fake, lib=_LIBRARY)
        self.op, self._results = getattr(torch.ops.narrowgemm, name).default, results

    def __call__(self, tensors: Tensors, options: Options) -> Results:
        """The tensors are known to be tensors, and the options to be hashable."""
        if in_forward_ad():
            refuse_tangents(self._name, self._named(tensors))
        if not is_traced(*tensors):
            if func_is_active():
                refuse_wrappers(self._name, self._named(tensors))
            return self._run(tensors, options)
        detached = [tensor.detach() if tensor is not None and tensor.requires_grad else tensor for tensor in tensors]
        results = self.op(*detached, *options)
        return (results,) if self._results == 1 else results or ()

    def _run(self, tensors: Tensors, options: Options) -> Results:
        parts, addresses = [self, options, current_settings()], []
        for tensor in tensors:
            if tensor is None:
                parts.append(None)
            else:
                address = tensor.data_ptr()
                addresses.append(address)
                parts.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % ALIGNMENT))
        key = tuple(parts)
        ready = launches.get(key) or launches.add(key, self._ready(tensors, options))
        results: Results = ready(tensors, addresses)
        return results

    def _named(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in zip(self._names, tensors, strict=True) if tensor is not None}

    def _ready(self, tensors: Tensors, options: Options) -> Callable[[Tensors, list[int]], Results]:
        named = self._named(tensors)
        program = program_of(self._parse(tensors, options), next(iter(named.values())).device, current_settings())
        for name in self._overwrites:
            check_distinct_elements(name, named[name])
        if (detour := program.detour) is None:
            return ReadyProgram(program, tuple(named))

        @torch.no_grad()
        def by_detour(tensors: Tensors, addresses: list[int]) -> Results:
            for name in self._overwrites:
                check_apart(name, self._named(tensors))
            return detour(self._parse(tensors, options))

        return by_detour

    def _split(self, arguments: tuple[Any, ...]) -> tuple[Tensors, Options]:
        """The dispatcher turns tuples into lists, which cannot be part of a key."""
        options = list(arguments[len(self._names) :])
        for index in self._lists:
            options[index] = None if options[index] is None else tuple(options[index])
        return arguments[: len(self._names)], tuple(options)

    def _returned(self, results: Results) -> Any:
        return results[0] if self._results == 1 else tuple(results) or None

    def _implementation(self, *arguments: Any) -> Any:
        return self._returned(self._run(*self._split(arguments)))

    def _fake(self, *arguments: Any) -> Any:
        results = self._parse(*self._split(arguments)).check().values()
        return self._returned([arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in results])
