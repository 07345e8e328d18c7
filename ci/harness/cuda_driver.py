"""A stand-in for NVIDIA's driver, which decodes what a launch hands it."""

import ctypes
import struct
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from narrowgemm_triton import cuda_driver, launcher, triton_internals

_DEPENDENT_LAUNCH, _CLUSTER_DIMENSION = 6, 4


class TensorMap(NamedTuple):
    """Outermost axis first, as in a `Descriptor`."""

    address: int
    shape: tuple
    byte_strides: tuple
    box: tuple


class Launched(NamedTuple):
    """`grid` counts blocks. `table` points to the parameters, for as long as the launch's callable lives."""

    grid: tuple
    threads: int
    shared_bytes: int
    stream: int
    cluster: int
    dependent: bool
    table: object

    def values(self, codes):
        """The first parameters, by their `struct` codes."""
        return [struct.unpack_from(code, ctypes.string_at(at, 8))[0] for code, at in zip(codes, self.table)]  # noqa: B905


class FakeDriver:
    def __init__(self):
        self.maps, self.launches, self.modules, self.status = [], [], 0, 0

    def __getattr__(self, name):
        return lambda *arguments: 0

    def cuModuleLoadData(self, *_):
        self.modules += 1
        return 0

    def cuTensorMapEncodeTiled(self, words, element, rank, address, shape, strides, box, *_):
        shape, strides = (struct.unpack(f"{rank}Q", packed) for packed in (shape, strides))
        self.maps.append(TensorMap(address.value, shape[::-1], strides[-2::-1], struct.unpack(f"{rank}I", box)[::-1]))
        words[0] = address.value
        return 0

    def cuLaunchKernelEx(self, reference, function, table, extra):
        config = reference._obj
        attributes = {entry.id: entry.value[0] for entry in config.attributes[: config.attribute_count]}
        cluster, dependent = attributes.get(_CLUSTER_DIMENSION, 1), _DEPENDENT_LAUNCH in attributes
        sizes = tuple(config.grid), config.block[0], config.shared_bytes
        self.launches.append(Launched(*sizes, config.stream or 0, cluster, dependent, table))
        return self.status


@contextmanager
def fake_driver():
    """Inside the block, `launch.load(0, tensors)` compiles for sm90 and `launch.at(0, ...)` reaches the stand-in."""
    driver = FakeDriver()
    with (
        mock.patch.object(cuda_driver, "library", return_value=driver),
        mock.patch.object(launcher, "_loaded", {}),
        triton_internals.absent_gpu("sm90"),
    ):
        try:
            yield driver
        finally:
            cuda_driver._tensor_map.cache_clear()
            cuda_driver._mishandles_small_tensors.cache_clear()


def driver_calls(launch):
    """The stand-in, after one launch on tensors that all start at address 4096."""
    with fake_driver() as driver:
        launch.load(0, defaultdict(lambda: torch.empty(16, dtype=torch.uint8)))
        launch.at(0, 0, defaultdict(lambda: 4096))()
    return driver
