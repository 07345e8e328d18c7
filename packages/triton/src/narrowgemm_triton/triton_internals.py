"""Every use of Triton's undocumented names. What they mean is known only up to the newest release tested."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import triton
from packaging.version import Version

from .cuda_driver import POINTER, TENSOR_MAP, Binary, Parameter, TmaEncoding

NEWEST_TESTED = (3, 9)

_SCALAR_CODES = {
    "i1": "b",
    "i8": "b",
    "i16": "h",
    "i32": "i",
    "i64": "q",
    "fp32": "f",
    "fp64": "d",
    "u1": "B",
    "u8": "B",
    "u16": "H",
    "u32": "I",
    "u64": "Q",
}
_SCRATCH_POINTERS = 2  # every kernel ends with one for the compiler and one for the profiler
_PTX_PARAMETER = re.compile(r"\.param\s+(?:\.align \d+\s+)?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?")


@cache
def _is_newer(version: str) -> bool:
    return Version(version).release[:2] > NEWEST_TESTED


def untested() -> str | None:
    """Why a launch with `box_rows` or `cluster` is refused, if it is. A kernel that needs either declines with this."""
    if not _is_newer(triton.__version__):
        return None
    newest = ".".join(map(str, NEWEST_TESTED))
    return f"it is tested up to Triton {newest}, and {triton.__version__} is installed; upgrade narrowgemm"


def current_stream(device: int) -> int:
    stream: int = triton.runtime.driver.active.get_current_stream(device)
    return stream


class Declared(NamedTuple):
    """One of a function's parameters. If `by_value`, an integer of 1 or a multiple of 16 gets code of its own."""

    constant: bool
    by_value: bool


def _hash_callees_first(function: Any) -> None:
    """Gives a function the same key in Triton's disk cache in every process, whichever kernel that used first.

    Triton 3.6 takes a callee's globals into its caller's hash only if the callee was hashed before.
    """
    finder = triton.runtime.jit.DependenciesFinder
    update_hash = finder._update_hash
    finder._update_hash = lambda self, callee: callee.cache_key and update_hash(self, callee)
    try:
        hash(function)
    finally:
        finder._update_hash = update_hash


_declared: dict[int, tuple[Any, tuple[Declared, ...]]] = {}  # by id, with the function to keep that unique


def declared_parameters(function: Any) -> tuple[Declared, ...]:
    """Call it before anything else hashes the function."""
    if id(function) not in _declared:
        if not untested():
            _hash_callees_first(function)
        listed = tuple(Declared(each.is_constexpr, not each.do_not_specialize) for each in function.params)
        _declared[id(function)] = function, listed
    return _declared[id(function)][1]


def compile_kernel(function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Triton's `CompiledKernel`, for the current device.

    An AMD kernel that spills scalar registers gets plain pointers in place of buffer descriptors: Triton 3.9.0 can
    spill two live descriptors to one place, and then loads from the wrong tensor.
    """
    declared_parameters(function)
    compiled = function.warmup(*arguments, grid=(1,), **options)
    automatic = compiled.metadata.target.backend == "hip" and not function.is_gluon()
    if not automatic or re.search(r"sgpr_spill_count:\s+0\b", compiled.asm.get("amdgcn", "")):
        return compiled
    with triton.knobs.amd.scope():
        triton.knobs.amd.use_buffer_ops = False
        return function.warmup(*arguments, grid=(1,), **options)


def triton_launch(compiled: Any, grid: Sequence[int], stream: int, arguments: Sequence[Any]) -> Callable[[], object]:
    """A call of Triton's own launcher, which skips the specialization."""
    if untested():
        return partial(compiled[grid], *arguments, stream=stream)
    no_hooks = (None,) * 3
    return partial(compiled.run, *grid, stream, compiled.function, compiled.packed_metadata, *no_hooks, *arguments)


def _flattened(kind: Any) -> Iterator[str]:
    if isinstance(kind, tuple):
        for part in kind:
            yield from _flattened(part)
    else:
        yield kind


def _tma_encoding(chosen: Mapping[str, Any]) -> TmaEncoding:
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    element_type = TMA_DTYPE_DEVICE_TO_HOST[chosen["elem_type"]]
    return TmaEncoding(chosen["swizzle"], element_type, chosen["elem_size"], tuple(chosen["block_size"]))


def _is_plain_cuda(metadata: Any) -> bool:
    """Whether a launch needs nothing but a grid and the arguments."""
    if untested() or metadata.target.backend != "cuda" or metadata.num_ctas != 1 or metadata.launch_cooperative_grid:
        return False
    special_maps = any(entry["fp4_padded"] or entry.get("is_im2col") for entry in metadata.tensordesc_meta or ())
    return not (
        special_maps or metadata.global_scratch_size or metadata.profile_scratch_size or metadata.instrumentation_mode
    )


def cuda_binary(function: Any, compiled: Any) -> Binary | None:
    """What the driver needs to run a compiled kernel, or None if only Triton can launch it."""
    metadata = compiled.metadata
    if not _is_plain_cuda(metadata):
        return None
    declared = zip(compiled.src.signature.values(), declared_parameters(function), strict=True)
    encodings, parameters = list(map(_tma_encoding, metadata.tensordesc_meta or ())), []
    for index, kind in enumerate(_flattened(tuple(kind for kind, each in declared if not each.constant))):
        if kind.startswith("*"):
            parameters.append(Parameter(index, POINTER))
        elif kind.startswith("tensordesc") and encodings:
            parameters.append(Parameter(index, TENSOR_MAP, encodings.pop(0)))
        elif kind in _SCALAR_CODES:
            parameters.append(Parameter(index, _SCALAR_CODES[kind]))
        elif kind != "constexpr":
            return None
    if "ptx" in compiled.asm:  # absent under TRITON_STORE_BINARY_ONLY
        _check_parameters(metadata.name, compiled.asm["ptx"], parameters)
    return Binary(
        name=metadata.name,
        cubin=compiled.asm["cubin"],
        threads=32 * metadata.num_warps,
        shared_bytes=metadata.shared,
        dependent_launch=bool(metadata.launch_pdl),
        parameters=tuple(parameters),
        null_pointers=_SCRATCH_POINTERS,
    )


def _check_parameters(name: str, ptx: str, parameters: Sequence[Parameter]) -> None:
    start = ptx.index(f".entry {name}(")
    entry = _PTX_PARAMETER.findall(ptx[start : ptx.index(")", start)])
    taken = [int(bits) // 8 * int(count or 1) for bits, count in entry]
    passed = [size for parameter in parameters for size in parameter.sizes] + [8] * _SCRATCH_POINTERS
    if taken != passed:
        raise RuntimeError(
            f"Triton {triton.__version__} compiled {name} for parameters of {taken} bytes, "
            f"but narrowgemm would pass {passed}; use a released Triton"
        )


@dataclass(frozen=True)
class _OfflineDriver:
    target: str

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        if self.target.startswith("sm"):
            return GPUTarget("cuda", int(self.target[2:]), 32)
        return GPUTarget("hip", self.target, 64 if self.target.startswith("gfx9") else 32)

    def get_current_device(self) -> str:
        return self.target

    def get_current_stream(self, device: object = None) -> int:
        return 0


@contextmanager
def absent_gpu(target: str) -> Iterator[None]:
    """Inside the block Triton compiles for that target, and touches no device."""
    drivers = triton.runtime.driver
    previous = drivers._active
    drivers.set_active(_OfflineDriver(target))
    try:
        yield
    finally:
        drivers.set_active(previous)
