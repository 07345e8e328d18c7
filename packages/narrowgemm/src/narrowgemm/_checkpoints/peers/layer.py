"""One quantized layer of another project's checkpoint, and what the projects' conventions have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from narrowgemm_formats import INT4_PACKINGS, Format

from ..._tensor.dtypes import FLOATS
from ..._tensor.parts import LARGEST_HADAMARD, check_transforms
from ..._tensor.qtensor import QTensor
from ...nn import Scheme
from ...nn._scheme import CALIBRATED
from ..weights import Weight

Tensors = dict[str, torch.Tensor]

CACHE_SCALES = ("k_scale", "v_scale", "kv_scale", "q_scale", "output_scale", "prob_output_scale")

_EMBEDDING = re.compile(r"(^|[._])(embed_tokens|embed_positions|embeddings?|embed|wte|wpe|shared|attention_bias)$")
_DATA_TYPES = {
    "e2m1": (torch.uint8, torch.float4_e2m1fn_x2),
    "e4m3fn": (torch.float8_e4m3fn,),
    "e5m2": (torch.float8_e5m2,),
    "int8": (torch.int8,),
}
_SCALE_TYPES = {
    "float32": (*FLOATS, torch.float8_e8m0fnu),
    "e8m0": (torch.uint8, torch.float8_e8m0fnu),
    "e4m3fn": (torch.float8_e4m3fn,),
}


def named_like_embedding(layer: str) -> bool:
    """A file does not say which of its matrices are lookup tables, so their usual names do."""
    return _EMBEDDING.search(layer) is not None


def _spelled(*dtypes: torch.dtype) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


class StoredLayer:
    """The tensors below one layer's name. Each must be taken, since one left over may change the values."""

    def __init__(self, name: str, parts: Tensors) -> None:
        self.name, self.left = name, dict(parts)

    def either(self, *parts: str) -> str:
        """The first of these names that the layer has, or else the first."""
        return next((part for part in parts if part in self.left), parts[0])

    def take(self, part: str, dtypes: Sequence[torch.dtype] = (), ndim: int | None = None) -> torch.Tensor:
        if part not in self.left:
            raise ValueError(f"its {part} is missing")
        tensor = self.left.pop(part)
        if dtypes and tensor.dtype not in dtypes:
            raise ValueError(f"its {part} is {_spelled(tensor.dtype)}, but the config implies {_spelled(*dtypes)}")
        if ndim not in (None, tensor.ndim):
            raise ValueError(f"its {part} has shape {list(tensor.shape)}, but the config implies {ndim} dimensions")
        return tensor

    def data(self, part: str, format: Format) -> torch.Tensor:
        """Elements that are stored as we store them."""
        return self.take(part, _DATA_TYPES[format.element], 2)

    def scale(self, part: str, format: Format) -> torch.Tensor:
        """Float scales are widened to float32, which is exact."""
        scale = self.take(part, _SCALE_TYPES[format.scale])
        return scale.float() if format.scale == "float32" else scale

    def number(self, part: str) -> torch.Tensor:
        """As float32 `[1]`."""
        value = self.take(part, FLOATS)
        if value.numel() != 1:
            raise ValueError(f"its {part} has shape {list(value.shape)}, but the config implies one number")
        return value.float().reshape(1)

    def refuse_zero_points(self, part: str, required: bool = False) -> None:
        if (required or part in self.left) and self.take(part).float().any():
            raise ValueError(f"it has nonzero zero points ({part}), which are not read from this kind of checkpoint")

    def refuse_act_order(self, part: str, q: QTensor) -> None:
        """`part` gives each column's scale group."""
        k = q.shape[-1]
        in_order = torch.arange(k, device="cpu") // (q.format.block[1] or max(k, 1))
        if part in self.left and not torch.equal(self.take(part).long(), in_order):
            raise ValueError(f"it is in act-order: {part} groups its columns out of order, which no format represents")


class Peer(ABC):
    """One project's `quantization_config`."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    def tidy(self, tensors: Tensors, layers: Sequence[str]) -> None:  # noqa: B027
        """Checks and changes `tensors` as a whole, before the quantized `layers` take theirs."""

    @abstractmethod
    def read(self, layer: StoredLayer) -> Weight:
        """The weight, exactly, and the scheme that the config gives it. Raises `ValueError` if it cannot."""


def unquantized_by(key: str) -> ValueError:
    return ValueError(f"its tensors are quantized, but the config's {key!r} leaves it unquantized")


@cache
def _scheme(activations: Format | str | None, weights: Format, static: bool, rounding: str | None) -> Scheme:
    return Scheme(activations, weights, input_scale=CALIBRATED if static else None, activation_rounding=rounding)


def with_activations(
    q: QTensor, activations: Format | str | None, input_scale: torch.Tensor | None = None, rounding: str | None = None
) -> Weight:
    return Weight(q, _scheme(activations, q.format, input_scale is not None, rounding), input_scale)


def matches_expression(name: str, pattern: str, prefix: str = "re:") -> bool:
    try:
        return pattern.startswith(prefix) and re.match(pattern.removeprefix(prefix), name) is not None
    except re.error as error:
        raise ValueError(f"the config's pattern {pattern!r} is not a regular expression ({error})") from None


def block_of(sizes: list[Any]) -> tuple[int, int]:
    if [type(size) for size in sizes] != [int, int]:
        raise ValueError(f"the config's block size is {sizes!r}; it should be [rows, columns]")
    return sizes[0], sizes[1]


def weight_of(
    data: torch.Tensor,
    scale: torch.Tensor,
    format: Format,
    zero_point: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
) -> QTensor:
    """Zero points that are all zero are left out, since the symmetric formats are faster."""
    zero_point = zero_point.contiguous() if zero_point is not None and zero_point.any() else None
    format = format if zero_point is None else replace(format, zero_point=True)
    try:
        return QTensor.from_parts(
            data.contiguous(), scale.contiguous(), format, zero_point=zero_point, global_scale=global_scale
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"the config contradicts its tensors: {error}") from None


def int4_data(values: torch.Tensor) -> torch.Tensor:
    """int8 values from -8 to 7, two to a byte."""
    if values.shape[-1] % 2:
        raise ValueError(f"its K is {values.shape[-1]}, and int4 needs an even K")
    codes = values.view(torch.uint8)
    return (codes[:, 0::2] & 0xF) | (codes[:, 1::2] << 4)


def unpacked_int4(words: torch.Tensor, packing: str, shape: tuple[int, int]) -> torch.Tensor:
    try:
        return torch.from_numpy(INT4_PACKINGS[packing].unpack(words.numpy(), shape))
    except ValueError as error:
        raise ValueError(f"the config contradicts its tensors: {error}") from None


def int4_data_across(words: torch.Tensor, packing: str, rows: int) -> torch.Tensor:
    """The plain data of words `[K, N/8]`, as AWQ packs them. Working on whole words is far faster than unpacking."""
    how = INT4_PACKINGS[packing]
    if len(words) % 2 or words.shape != how.stored_shape((rows, len(words))):
        raise ValueError(
            f"the config contradicts its tensors: words {list(words.shape)} are no [K, N/8] for N = {rows}"
        )
    even, odd, low = words[0::2], words[1::2], 0x0F0F0F0F
    planes = [(even & low) | ((odd & low) << 4), ((even >> 4) & low) | (odd & ~low)]  # of even and of odd nibbles
    columns = torch.stack([plane.view(torch.uint8).T.contiguous().unflatten(0, (-1, 4)) for plane in planes], 2)
    nibbles = [how.order.index(row) for row in range(8)]
    return columns.flatten(1, 2)[:, nibbles].flatten(0, 1)[:rows] ^ (0x11 * how.excess)


def check_sylvester(name: str, matrix: torch.Tensor) -> None:
    """A stored rotation must be the Sylvester Hadamard matrix of ones and minus ones."""
    expected = torch.ones(1, 1, device="cpu")
    while len(expected) < min(matrix.shape[0] if matrix.ndim else 0, LARGEST_HADAMARD):
        expected = torch.kron(expected.new_tensor([[1, 1], [1, -1]]), expected)
    if not torch.equal(matrix.float(), expected):
        raise ValueError(
            f"{name}, of shape {list(matrix.shape)}, is not a Sylvester Hadamard matrix of at most {LARGEST_HADAMARD} "
            "rows; random, trained and larger rotations are not supported"
        )


def rotated_in_blocks(q: QTensor, size: int) -> QTensor:
    """A weight whose activations are rotated, in blocks of `size` columns, before they meet it."""
    try:
        check_transforms(None, size, q.shape[-1], q.device)
    except ValueError as error:
        raise ValueError(f"its input's rotation is not supported: {error}") from None
    return replace(q, hadamard=size)
