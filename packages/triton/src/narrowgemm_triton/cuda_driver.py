"""Loading and launching NVIDIA kernels through the driver's C interface.

A launch is one call of `cuLaunchKernelEx` on parameters that were laid out beforehand. Triton's launcher parses every
argument and encodes every TMA descriptor each time, and can set neither a box nor a cluster apart from the kernel's.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import addressof, byref, c_int, c_uint, c_uint64, c_void_p
from functools import cache, lru_cache
from typing import Any, NamedTuple

from .arguments import Descriptor, Pointer

TENSOR_MAP_BYTES = 128
POINTER, TENSOR_MAP = "P", "T"

# From cuda.h.
_MAX_DYNAMIC_SHARED_BYTES, _NON_PORTABLE_CLUSTER_SIZE = 8, 14
_CLUSTER_DIMENSION, _CLUSTER_SCHEDULING, _DEPENDENT_LAUNCH = 4, 5, 6
_PREFER_SHARED, _SPREAD, _PROMOTE_128_BYTES = 1, 1, 2
_DEFAULT_SHARED_BYTES, _PORTABLE_CLUSTER = 48 * 1024, 8


class TmaEncoding(NamedTuple):
    """What the compiler chose for a descriptor. `swizzle` and `element_type` are the driver's enumerations."""

    swizzle: int
    element_type: int
    element_bytes: int
    box: tuple[int, ...]


class Parameter(NamedTuple):
    """The launch argument, counted with tuples flattened, that fills one of the kernel's parameters.

    `kind` is `POINTER`, `TENSOR_MAP` or a scalar's `struct` code. A descriptor's shape and strides follow its map.
    """

    argument: int
    kind: str
    encoding: TmaEncoding | None = None

    @property
    def codes(self) -> str:
        """The `struct` code of each value that it passes, taking a tensor map by its address."""
        if self.encoding is not None:
            return "Q" + "i" * len(self.encoding.box) + "q" * len(self.encoding.box)
        return "Q" if self.kind == POINTER else self.kind

    @property
    def sizes(self) -> list[int]:
        sizes = [struct.calcsize(code) for code in self.codes]
        return [TENSOR_MAP_BYTES, *sizes[1:]] if self.kind == TENSOR_MAP else sizes


class Binary(NamedTuple):
    """A compiled kernel. It has `null_pointers` more parameters than are listed, for scratch that it does not use."""

    name: str
    cubin: bytes
    threads: int
    shared_bytes: int
    dependent_launch: bool
    parameters: tuple[Parameter, ...]
    null_pointers: int


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


@cache
def library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _call(device: int, name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        _recover(status, device, name, *arguments)


def _recover(status: int, device: int, name: str, *arguments: Any) -> None:
    """Raise, unless the call failed only because this thread had not used the GPU yet and so had no context."""
    driver, context, handle, text = library(), c_void_p(), c_int(), ctypes.c_char_p()
    if not driver.cuCtxGetCurrent(byref(context)) and not context:
        driver.cuDeviceGet(byref(handle), device)
        driver.cuDevicePrimaryCtxRetain(byref(context), handle)
        driver.cuCtxSetCurrent(context)
        status = getattr(driver, name)(*arguments)
    if status:
        driver.cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{name} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")


@cache
def _mishandles_small_tensors() -> bool:
    """Up to CUDA 13.1 the driver sets a flag that is wrong below 128 KiB. CUTLASS and Triton 3.9 clear it too."""
    version = c_int()
    library().cuDriverGetVersion(byref(version))
    return version.value <= 13010


@lru_cache(1 << 14)
def _tensor_map(
    device: int, encoding: TmaEncoding, shape: tuple[int, ...], strides: tuple[int, ...], address: int
) -> ctypes.Array[c_uint64]:
    if strides[-1] != 1:
        raise ValueError(f"a TMA descriptor has the strides {strides}; its last axis must be contiguous")
    memory, rank = (ctypes.c_char * (2 * TENSOR_MAP_BYTES))(), len(shape)
    words = (c_uint64 * (TENSOR_MAP_BYTES // 8)).from_buffer(memory, -addressof(memory) % TENSOR_MAP_BYTES)
    byte_strides = [stride * encoding.element_bytes for stride in strides]
    _call(
        *(device, "cuTensorMapEncodeTiled", words, encoding.element_type, rank, c_void_p(address)),
        struct.pack(f"{rank}Q", *shape[::-1]),
        struct.pack(f"{rank}Q", *byte_strides[-2::-1], 0),
        struct.pack(f"{rank}I", *encoding.box[::-1]),
        struct.pack(f"{rank}I", *[1] * rank),  # every element is moved
        *(0, encoding.swizzle, _PROMOTE_128_BYTES, 0),  # not interleaved; zeros out of bounds
    )
    last_byte = sum([(size - 1) * stride for size, stride in zip(shape, byte_strides, strict=True)])
    if last_byte + 1 < 128 * 1024 and _mishandles_small_tensors():
        words[1] &= ~(1 << 21)
    return words


class CudaKernel:
    """A binary, loaded on the current device for the life of the process."""

    def __init__(self, binary: Binary, device: int) -> None:
        self.binary, self.device, self.function = binary, device, c_void_p()
        module = c_void_p()
        _call(device, "cuModuleLoadData", byref(module), binary.cubin)
        _call(device, "cuModuleGetFunction", byref(self.function), module, binary.name.encode())
        if binary.shared_bytes > _DEFAULT_SHARED_BYTES:
            _call(device, "cuFuncSetCacheConfig", self.function, _PREFER_SHARED)
            _call(device, "cuFuncSetAttribute", self.function, _MAX_DYNAMIC_SHARED_BYTES, binary.shared_bytes)
        codes = "".join(parameter.codes for parameter in binary.parameters) + "Q" * binary.null_pointers
        self.values = struct.Struct("=" + "".join(f"{code}{8 - struct.calcsize(code)}x" for code in codes))


@cache
def _attributes(dependent_launch: bool, cluster: int) -> ctypes.Array[_Attribute]:
    listed: list[tuple[int, tuple[int, ...]]] = [(_DEPENDENT_LAUNCH, (1,))] if dependent_launch else []
    if cluster > 1:
        listed += [(_CLUSTER_DIMENSION, (cluster, 1, 1)), (_CLUSTER_SCHEDULING, (_SPREAD,))]
    return (_Attribute * len(listed))(*[_Attribute(*entry) for entry in listed])


def _with_box_rows(encoding: TmaEncoding, descriptor: Descriptor) -> TmaEncoding:
    assert descriptor.box_rows is not None
    if encoding.box[0] != descriptor.block[0]:
        raise ValueError(f"box_rows cannot be set for a block of {descriptor.block}: its rows take several transfers")
    return encoding._replace(box=(descriptor.box_rows, *encoding.box[1:]))


class CudaLaunch:
    """A kernel with its grid and its flattened arguments, all but the addresses.

    The driver takes a table of pointers, one to each parameter's value. The scalars are stored once, here. Each set of
    addresses gets a copy of the table, and is stored at that copy's end.
    """

    def __init__(self, kernel: CudaKernel, grid: Sequence[int], cluster: int, arguments: Sequence[Any]) -> None:
        self._kernel, self._grid, self._cluster = kernel, (grid[0] * cluster, *grid[1:]), cluster
        self._pointers: list[tuple[int, Pointer]] = []
        self._descriptors: list[tuple[int, Descriptor, TmaEncoding]] = []
        self._configs: dict[int, Any] = {}
        values: list[Any] = []
        for index, kind, encoding in kernel.binary.parameters:
            argument = arguments[index]
            if encoding is not None:
                if argument.box_rows is not None:
                    encoding = _with_box_rows(encoding, argument)
                self._descriptors.append((len(values), argument, encoding))
                values += (0, *argument.shape, *argument.strides)
            elif kind == POINTER:
                self._pointers.append((len(values), argument))
                values.append(0)
            else:
                values.append(argument)
        values += [0] * kernel.binary.null_pointers
        self._values = (c_uint64 * len(values)).from_buffer_copy(kernel.values.pack(*values))
        self._count, slots, first = len(values), len(values) + len(self._pointers), addressof(self._values)
        self._table, self._table_type = struct.pack(f"{slots}Q", *range(first, first + 8 * slots, 8)), c_uint64 * slots
        if cluster > _PORTABLE_CLUSTER:
            _call(kernel.device, "cuFuncSetAttribute", kernel.function, _NON_PORTABLE_CLUSTER_SIZE, 1)

    def _config(self, stream: int) -> Any:
        binary = self._kernel.binary
        attributes, block = _attributes(binary.dependent_launch, self._cluster), (binary.threads, 1, 1)
        config = byref(_Config(self._grid, block, binary.shared_bytes, stream, attributes, len(attributes)))
        return self._configs.setdefault(stream, config)

    def at(self, stream: int, addresses: Mapping[str, int]) -> Callable[[], object]:
        if not math.prod(self._grid):
            return lambda: None
        table = self._table_type.from_buffer_copy(self._table)
        device, function = self._kernel.device, self._kernel.function
        start, pointed_to = addressof(table), [self._values]
        for slot, (position, pointer) in enumerate(self._pointers, self._count):
            table[slot] = addresses[pointer.name] + pointer.offset
            table[position] = start + 8 * slot
        for position, descriptor, encoding in self._descriptors:
            address = addresses[descriptor.pointer.name] + descriptor.pointer.offset
            pointed_to.append(_tensor_map(device, encoding, descriptor.shape, descriptor.strides, address))
            table[position] = addressof(pointed_to[-1])
        config, launch_kernel = self._configs.get(stream) or self._config(stream), library().cuLaunchKernelEx

        def launch(kept_alive: object = pointed_to) -> None:
            if status := launch_kernel(config, function, table, None):
                _recover(status, device, "cuLaunchKernelEx", config, function, table, None)

        return launch
