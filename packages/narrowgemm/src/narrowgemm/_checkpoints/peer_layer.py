"""One quantized layer of another project's checkpoint, and what the projects' conventions have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from narrowgemm_formats import INT4_PACKINGS, Format, pack_nibbles

from .._tensor.qtensor import QTensor
from ..nn import Scheme
from .shards import Shards

CACHE_SCALES = ("k_scale", "v_scale", "kv_scale", "q_scale", "output_scale", "prob_output_scale")

_DATA_TYPES = {"e2m1": ("U8", "F4"), "e4m3fn": ("F8_E4M3",), "e5m2": ("F8_E5M2",), "int8": ("I8",)}
_SCALE_TYPES = {"float32": ("BF16", "F16", "F32", "F8_E8M0"), "e8m0": ("U8", "F8_E8M0")}


class StoredLayer:
    """The tensors directly under one layer's name. Each must be taken, since one left over may change the values."""

    def __init__(self, shards: Shards, name: str, parts: Sequence[str]) -> None:
        self.name, self.left, self._shards = name, set(parts), shards

    def take(self, part: str, dtypes: Sequence[str] = (), ndim: int | None = None) -> torch.Tensor:
        if part not in self.left:
            raise ValueError(f"its {part} is missing")
        header = self._shards.headers[f"{self.name}.{part}"]
        if dtypes and header.dtype not in dtypes:
            raise ValueError(f"its {part} is {header.dtype}, but the config implies {' or '.join(dtypes)}")
        if ndim not in (None, len(header.shape)):
            raise ValueError(f"its {part} has shape {list(header.shape)}, but the config implies {ndim} dimensions")
        self.left.remove(part)
        return self._shards.read(f"{self.name}.{part}")

    def data(self, part: str, format: Format) -> torch.Tensor:
        """Elements that are stored as we store them."""
        return self.take(part, _DATA_TYPES[format.element], 2)

    def scale(self, part: str, format: Format) -> torch.Tensor:
        """Float scales are widened to float32, which is exact."""
        scale = self.take(part, _SCALE_TYPES[format.scale])
        return scale.float() if format.scale == "float32" else scale

    def refuse_zero_points(
        self, part: str, required: bool = False, unpack: Callable[[torch.Tensor], Any] = torch.Tensor.float
    ) -> None:
        if (required or part in self.left) and unpack(self.take(part)).any():
            raise ValueError(f"it has nonzero zero points ({part}), and only symmetric formats can be represented")


class Peer(ABC):
    """One project's `quantization_config`."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    @abstractmethod
    def read(self, layer: StoredLayer) -> tuple[QTensor, Scheme]:
        """The weight, exactly, and the scheme that the config gives it. Raises `ValueError` if it cannot."""


def unquantized_by(key: str) -> ValueError:
    return ValueError(f"its tensors are quantized, but the config's {key!r} leaves it unquantized")


def static(is_static: bool) -> dict[str, Any]:
    """The field of a scheme whose activation scale is stored beside the weight."""
    return {"input_scale": "calibrated"} if is_static else {}


def matches_expression(name: str, pattern: str) -> bool:
    try:
        return pattern.startswith("re:") and re.match(pattern[3:], name) is not None
    except re.error as error:
        raise ValueError(f"the config's pattern {pattern!r} is not a regular expression ({error})") from None


def block_of(sizes: list[Any]) -> tuple[int, int]:
    if [type(size) for size in sizes] != [int, int]:
        raise ValueError(f"the config's block size is {sizes!r}; it should be [rows, columns]")
    return sizes[0], sizes[1]


def weight_of(data: torch.Tensor, scale: torch.Tensor, format: Format) -> QTensor:
    try:
        return QTensor.from_parts(data.contiguous(), scale.contiguous(), format)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the config contradicts its tensors: {error}") from None


def int4_data(values: np.ndarray[Any, Any]) -> torch.Tensor:
    return torch.from_numpy(pack_nibbles(values.view(np.uint8) & np.uint8(0xF)))


def unpacked_int4(words: torch.Tensor, packing: str, shape: tuple[int, int]) -> np.ndarray[Any, Any]:
    try:
        return INT4_PACKINGS[packing].unpack(words.numpy(), shape)
    except ValueError as error:
        raise ValueError(f"the config contradicts its tensors: {error}") from None
