"""An eager GEMM like the last one of its shapes goes straight to its launches.

That leaves little more than the allocations and the driver's own time, so two launches cost what torch's one does.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import Protocol, cast, runtime_checkable

import torch

from .._tensor.qtensor import QTensor
from ..backend.operands import ALIGNMENT
from . import memory
from .memo import Memo
from .running import journals
from .select import Choice
from .settings import current_settings

# Dynamo's check of tensors' classes, devices, types, sizes and strides, in one call.
_Guards = torch._C._dynamo.guards.TensorGuards
_CACHED_ADDRESSES = 512

Tensors = tuple[torch.Tensor, ...]
Launches = tuple[Callable[[], object], ...]


@runtime_checkable
class Rebindable(Protocol):
    """A launch that, once it has run on a device, can do so again given nothing but addresses."""

    def at(self, device: int, stream: int, addresses: Mapping[str, int]) -> Callable[[], object]: ...


class Replay:
    """A choice's launches, for inputs that differ from `inputs` in nothing but their addresses."""

    def __init__(self, choice: Choice, inputs: Mapping[str, torch.Tensor], out: torch.Tensor) -> None:
        self.choice, self.device = choice, out.get_device()
        self.result = (tuple(out.shape), out.stride(), out.dtype)
        self.scratch = [((size,), (1,), torch.uint8) for size in choice.plan.scratch.values()]
        self.admits: Callable[..., bool] = lambda *inputs: False
        names, device = (*inputs, "out", *choice.plan.scratch), self.device
        launches = cast(tuple[Rebindable, ...], choice.plan.launches)
        offsets = [tensor.data_ptr() % ALIGNMENT for tensor in inputs.values()]

        @lru_cache(_CACHED_ADDRESSES)  # torch's allocator hands out the same few addresses again and again
        def launches_at(stream: int, *addresses: int) -> Launches:
            if any(address % ALIGNMENT != offset for address, offset in zip(addresses, offsets, strict=False)):
                return ()
            named = dict(zip(names, addresses, strict=True))
            return tuple(launch.at(device, stream, named) for launch in launches)

        self.launches_at = launches_at

    @staticmethod
    def of(choice: Choice, inputs: Mapping[str, torch.Tensor], out: torch.Tensor) -> "Replay | None":
        able = all(isinstance(launch, Rebindable) for launch in choice.plan.launches)
        return Replay(choice, inputs, out) if able and not current_settings().emulated else None

    def guard(self, inputs: Tensors) -> None:
        """Renewed by each call on the whole path: guards also see modes, such as autocast, that no choice does."""
        self.admits = _Guards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


latest: Memo[Replay] = Memo()


def keyed(
    a: QTensor | torch.Tensor, w: QTensor, bias: torch.Tensor | None, options: tuple[object, ...]
) -> tuple[Hashable, Tensors]:
    """All of a call that the guards do not see, with enough shapes to tell most calls apart; and its inputs."""
    if isinstance(a, QTensor):
        inputs: Tensors = (a.data, a.scale, w.data, w.scale)
        kind: Hashable = (a.format.name, a.layout, a._shape)
    else:
        inputs, kind = (a, w.data, w.scale), None
    key = (inputs[0].shape, kind, w._shape or w.data.shape, w.format.name, w.layout, bias is None, options)
    return (key, current_settings()), inputs if bias is None else (*inputs, bias)


def replayed(
    a: QTensor | torch.Tensor, w: QTensor, bias: torch.Tensor | None, options: tuple[object, ...]
) -> torch.Tensor | None:
    """The call's result; or None, having done nothing, if it needs the whole path. Its arguments are unchecked."""
    try:
        key, inputs = keyed(a, w, bias, options)
        replay = latest.get(key)
    except (AttributeError, TypeError):
        return None
    if replay is None or not replay.admits(*inputs) or replay.device != torch._C._cuda_getDevice():
        return None
    allocate = memory._on_current_card
    out: torch.Tensor = allocate(*replay.result)
    tensors = (*inputs, out, *[allocate(*size) for size in replay.scratch]) if replay.scratch else (*inputs, out)
    stream = torch._C._cuda_getCurrentRawStream(replay.device)
    launches = replay.launches_at(stream, *map(torch.Tensor.data_ptr, tensors))
    if not launches:
        return None
    for launch in launches:
        launch()
    for choices in journals.get():
        choices.append(replay.choice)
    return out
