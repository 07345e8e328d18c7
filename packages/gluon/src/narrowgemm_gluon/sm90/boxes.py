"""Launches with what Gluon cannot express: TMA boxes of any number of lines, and clusters of lone blocks.

Both lie in what the host hands the driver, and not in the kernel's code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import triton

from narrowgemm.backend import Tensors
from narrowgemm_triton.launcher import Descriptor, Launch
from narrowgemm_triton.relaunch import relauncher


@dataclass(frozen=True)
class Box(Descriptor):
    """Each transfer moves `lines` lines, whatever `block` says."""

    lines: int


class _Reboxed:
    """A compiled kernel, as far as `relauncher` looks at one, with one launch's boxes and cluster in its metadata."""

    def __init__(self, compiled: Any, arguments: Sequence[Any], cluster: int) -> None:
        descriptors = [argument for argument in arguments if isinstance(argument, Descriptor)]
        encodings = [
            encoding | {"block_size": [box.lines, *encoding["block_size"][1:]]} if isinstance(box, Box) else encoding
            for box, encoding in zip(descriptors, compiled.metadata.tensordesc_meta, strict=True)
        ]
        self.run, self.source = compiled.run, compiled.src
        warps, _, shared = compiled.packed_metadata
        self.function, self.packed_metadata = compiled.function, (warps, cluster, shared)
        self.metadata = compiled.metadata._replace(tensordesc_meta=encodings)

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        driver, no_hooks = triton.runtime.driver.active, (None,) * 3
        launcher = driver.launcher_cls(self.source, self.metadata)

        def launch(*arguments: Any) -> None:
            stream = driver.get_current_stream(driver.get_current_device())
            launcher(*grid, stream, self.function, self.packed_metadata, *no_hooks, *arguments)

        return launch


@dataclass(frozen=True, eq=False)
class BoxedLaunch(Launch):
    """The grid counts clusters of `cluster` blocks."""

    cluster: int = 1

    def __call__(self, tensors: Tensors) -> None:
        device = tensors["w"].get_device()
        relaunch = self._handles.get(device)
        if relaunch is None:
            bound = self._bound(tensors)
            kernel = _Reboxed(self._compiled(bound), self.arguments, self.cluster)
            relaunch = self._handles[device] = relauncher(kernel, (*self.grid, 1, 1)[:3], self.arguments, bound, device)
        relaunch(tensors)
