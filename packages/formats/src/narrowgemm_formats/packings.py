"""Four-bit codes packed two to a byte, in our order and in other projects'."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .elements import Bytes
from .format import ceil_div


def pack_nibbles(codes: Bytes) -> Bytes:
    """[..., K] codes to [..., K/2] bytes, the even element in the low nibble."""
    if codes.shape[-1] % 2:
        raise ValueError(f"K is {codes.shape[-1]}, but 4-bit data packs two to a byte; use an even K")
    return codes[..., 0::2] | (codes[..., 1::2] << np.uint8(4))


def unpack_nibbles(data: Bytes) -> Bytes:
    return np.stack([data & 0xF, data >> 4], axis=-1).reshape(*data.shape[:-1], 2 * data.shape[-1])


@dataclass(frozen=True)
class Int4Packing:
    """How a weight [N, K] of values from -8 to 7 is stored.

    A word holds a run of `len(order)` values along `axis`; nibble i holds element `order[i]` of the
    run, as the value plus `excess` modulo 16. A short last run is filled with zeros.
    """

    order: tuple[int, ...]
    excess: int
    axis: str = "K"
    transposed: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<i4" if len(self.order) == 8 else "u1")

    def stored_shape(self, shape: tuple[int, int]) -> tuple[int, int]:
        n, k = shape
        n, k = (n, ceil_div(k, len(self.order))) if self.axis == "K" else (ceil_div(n, len(self.order)), k)
        return (k, n) if self.transposed else (n, k)

    def pack(self, values: NDArray[np.integer]) -> NDArray[Any]:
        if values.ndim != 2 or values.dtype.kind not in "iu":
            raise ValueError(f"values is {values.dtype} {list(values.shape)}; use integers [N, K]")
        if values.size and not -8 <= values.min() <= values.max() <= 7:
            raise ValueError(f"values runs from {values.min()} to {values.max()}; int4 holds -8 to 7")
        rows = values if self.axis == "K" else values.T
        padded = np.pad(rows.astype(np.int8), ((0, 0), (0, -rows.shape[1] % len(self.order))))
        runs = padded.reshape(len(padded), padded.shape[1] // len(self.order), len(self.order))
        codes = (runs[..., self.order] + self.excess).view(np.uint8) & np.uint8(0xF)
        words = np.ascontiguousarray(pack_nibbles(codes)).view(self.dtype)[..., 0]
        return np.ascontiguousarray(words.T if self._runs_down_columns else words)

    def unpack(self, words: NDArray[Any], shape: tuple[int, int]) -> NDArray[np.int8]:
        if words.shape != self.stored_shape(shape) or words.dtype != self.dtype:
            raise ValueError(
                f"words is {words.dtype} {list(words.shape)}; "
                f"a weight {list(shape)} is stored as {self.dtype} {list(self.stored_shape(shape))}"
            )
        rows = np.ascontiguousarray(words.T if self._runs_down_columns else words)
        runs = unpack_nibbles(rows[..., None].view(np.uint8))[..., np.argsort(self.order)]
        codes = runs.reshape(len(rows), rows.shape[1] * len(self.order)).astype(np.int8)
        values = ((codes - self.excess + 8) & 0xF) - 8
        return np.ascontiguousarray((values if self.axis == "K" else values.T)[: shape[0], : shape[1]])

    @property
    def _runs_down_columns(self) -> bool:
        return self.transposed == (self.axis == "K")


_IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
_EVENS_FIRST = (0, 2, 4, 6, 1, 3, 5, 7)

INT4_PACKINGS = {
    "plain": Int4Packing((0, 1), excess=0),
    "compressed_tensors": Int4Packing(_IN_ORDER, excess=8),
    "gptq": Int4Packing(_IN_ORDER, excess=8, transposed=True),
    "awq": Int4Packing(_EVENS_FIRST, excess=8, axis="N", transposed=True),
    "quark_reorder": Int4Packing(_EVENS_FIRST, excess=0, axis="N", transposed=True),
    "quark_order": Int4Packing(_IN_ORDER, excess=0, axis="N", transposed=True),
    "quark_channel": Int4Packing(_EVENS_FIRST, excess=0),
    "aiter": Int4Packing((0, 4, 1, 5, 2, 6, 3, 7), excess=0),
    "ck_host": Int4Packing((1, 0), excess=8),
    "ck_host_signed": Int4Packing((1, 0), excess=0),
    "ck_device": Int4Packing(_EVENS_FIRST, excess=8),
}
