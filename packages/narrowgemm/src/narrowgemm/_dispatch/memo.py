"""Calls that were seen before skip validation and choice, which cost more host time than a launch."""

from collections.abc import Hashable
from typing import Generic, TypeVar

import torch

from .._tensor.qtensor import QTensor
from ..backend.operands import ALIGNMENT

_CAPACITY = 1 << 14

Entry = TypeVar("Entry")


def signature(value: QTensor | torch.Tensor | None) -> Hashable:
    """All that validation and choice can see of an argument. It is spelled out, since every call pays for it."""
    if isinstance(value, QTensor):
        data, scale = value.data, value.scale
        return (
            data.shape, data.stride(), data.dtype, data.get_device(), data.data_ptr() % ALIGNMENT,
            scale.shape, scale.stride(), scale.dtype, scale.get_device(), scale.data_ptr() % ALIGNMENT,
            value.format.name, value.layout, value._shape,
        )  # fmt: skip
    if value is None:
        return None
    return value.shape, value.stride(), value.dtype, value.get_device(), value.data_ptr() % ALIGNMENT


def in_place(given: dict[str, torch.Tensor], used: dict[str, torch.Tensor]) -> bool:
    """Whether a call ran on its caller's own memory, with no copy or conversion to repeat."""
    return all(given[name].data_ptr() == tensor.data_ptr() for name, tensor in used.items())


class Memo(dict[Hashable, Entry], Generic[Entry]):
    def remember(self, key: Hashable, entry: Entry) -> None:
        if len(self) >= _CAPACITY:
            self.clear()
        self[key] = entry
