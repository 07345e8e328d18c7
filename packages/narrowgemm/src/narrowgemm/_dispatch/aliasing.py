"""An output must share no byte with an input, or with itself."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def _addresses(tensor: torch.Tensor) -> NDArray[Any]:
    """An array at the tensor's addresses, on whichever device. It is never read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def check_distinct_elements(name: str, written: torch.Tensor) -> None:
    reach = 0
    for stride, size in sorted(zip(written.stride(), written.shape, strict=True)) if written.numel() else ():
        if size > 1 and stride <= reach:
            raise ValueError(
                f"{name} has shape {list(written.shape)} and strides {list(written.stride())}, so it overlaps itself; "
                "use a tensor whose elements are distinct"
            )
        reach += (size - 1) * stride


def check_apart(name: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """The tensor of that name against all the others."""
    written = tensors[name]
    start, end = _extent(written)
    for other, tensor in tensors.items():
        first, last = _extent(tensor)
        near = other != name and first < end and start < last and tensor.numel() and written.numel()
        if near and np.shares_memory(_addresses(written), _addresses(tensor)):
            raise ValueError(f"{name} overlaps {other}; use memory that no input shares")
