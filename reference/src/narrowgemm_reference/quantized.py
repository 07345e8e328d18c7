"""A plain quantized tensor, and the values that it stands for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike, NDArray

from narrowgemm_formats import ELEMENTS, SCALE_TYPES, Format, decode_scale, unpack_nibbles

from .arrays import Array

_CHUNK_ELEMENTS = 1 << 18


def row_chunks(rows: int, columns: int, elements: int = _CHUNK_ELEMENTS) -> Iterator[slice]:
    """Slices of about `elements` each, which bound the size of temporaries."""
    step = max(1, elements // max(1, columns))
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


def as_rows(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _checked_scale(scale: Array, format: Format, shape: tuple[int, ...]) -> Array:
    dtype = np.dtype(SCALE_TYPES[format.scale])
    as_bytes = scale.dtype == np.uint8 and dtype.itemsize == 1
    if scale.dtype != dtype and not as_bytes:
        raise TypeError(f"scale is {scale.dtype}; {format} takes {dtype}")
    return scale.view(dtype).reshape(format.plain_scale_shape(scale.shape, shape))


def _check_presence(name: str, part: Array | None, format: Format) -> None:
    if getattr(format, name) != (part is not None):
        raise ValueError(f"{format} has {'a' if part is None else 'no'} {name}; use the parts that the format has")


def _checked_zero_point(zero_point: Array | None, scale: Array, format: Format) -> Array | None:
    _check_presence("zero_point", zero_point, format)
    if zero_point is None:
        return None
    if zero_point.dtype not in (np.int8, np.uint8) or zero_point.squeeze().shape != scale.squeeze().shape:
        raise ValueError(f"zero_point is {zero_point.dtype} {list(zero_point.shape)}; use int8 {list(scale.shape)}")
    return zero_point.view(np.int8).reshape(scale.shape)


def checked_global_scale(global_scale: Array | None, format: Format, shape: tuple[int, ...]) -> Array | None:
    _check_presence("global_scale", global_scale, format)
    if global_scale is None:
        return None
    global_scale = np.asarray(global_scale)
    forms = ((1,), (*shape[:-2], 1, 1), (*shape[:-1], 1))
    if global_scale.dtype == np.float32 and global_scale.shape in forms:
        return global_scale
    if global_scale.dtype == np.float32 and global_scale.size == 1:
        return global_scale.reshape(1)
    options = " or ".join(str(list(form)) for form in forms)
    raise ValueError(f"global_scale is {global_scale.dtype} {list(global_scale.shape)}; use float32 {options}")


@dataclass(frozen=True, init=False)
class Quantized:
    """The value of an element is `(element - zero_point) * scale * global_scale`, of the parts that its format has.

    `data` holds the bytes, whichever one-byte type they came in. `zero_point` has the scales' shape, and
    `global_scale` is [1], [..., 1, 1] or [..., rows, 1].
    """

    data: NDArray[np.uint8]
    scale: Array
    format: Format
    zero_point: Array | None
    global_scale: Array | None

    def __init__(
        self,
        data: Array,
        scale: Array,
        format: Format | str,
        *,
        zero_point: Array | None = None,
        global_scale: Array | None = None,
    ) -> None:
        if data.dtype.itemsize != 1 or data.ndim == 0:
            raise TypeError(f"data is {data.dtype} {list(data.shape)}; use bytes of shape [..., K]")
        object.__setattr__(self, "data", data.view(np.uint8))
        object.__setattr__(self, "format", Format.of(format))
        object.__setattr__(self, "scale", _checked_scale(np.asarray(scale), self.format, self.shape))
        object.__setattr__(self, "zero_point", _checked_zero_point(zero_point, self.scale, self.format))
        object.__setattr__(self, "global_scale", checked_global_scale(global_scale, self.format, self.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.data.shape[-1] * self.format.per_byte)

    def spread(self, part: Array, rows: slice) -> Array:
        """The entry of the scales or the zero points for each element in some rows."""
        height = self.shape[-2] if len(self.shape) > 1 else 1
        matrix, row = np.divmod(np.arange(rows.start, rows.stop), max(height, 1))
        block_rows, block_columns = self.format.block
        if block_rows is None:
            index = matrix if part.size > 1 else np.zeros_like(matrix)
        else:
            index = matrix * -(-height // block_rows) + row // block_rows
        entries = as_rows(part)[index]
        return entries if block_columns is None else entries.repeat(block_columns, axis=1)[:, : self.shape[-1]]

    def scales(self, rows: slice) -> NDArray[np.float64]:
        """The whole scale of each element in some rows, exactly."""
        scales = decode_scale(self.spread(self.scale, rows), self.format.scale).astype(np.float64)
        if self.global_scale is not None:
            scales *= np.broadcast_to(self.global_scale, (*self.shape[:-1], 1)).flat[rows][:, None]
        return scales

    def rows(self, rows: slice, *, scaled: bool = True) -> NDArray[np.float64]:
        """The exact values of some rows, counted through the tensor's matrices."""
        data = as_rows(self.data)[rows]
        codes = unpack_nibbles(data) if self.format.per_byte == 2 else data
        values = ELEMENTS[self.format.element].values.astype(np.float64)[codes]
        if self.zero_point is not None:
            values -= self.spread(self.zero_point, rows)
        if scaled:
            with np.errstate(invalid="ignore"):
                values *= self.scales(rows)
        return values


def dequantize(q: Quantized, dtype: DTypeLike = np.float32) -> Array:
    """The values that `q` stands for. They are exact in float64; narrower types multiply the scales in float32."""
    values = np.empty(q.shape, dtype)
    flat = as_rows(values)
    with np.errstate(over="ignore", invalid="ignore"):
        for rows in row_chunks(*flat.shape):
            scales = q.scales(rows)
            flat[rows] = q.rows(rows, scaled=False) * (scales if values.dtype == np.float64 else scales.astype("f"))
    return values
