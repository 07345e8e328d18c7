"""Quantizing and dequantizing: the bytes that every back end must give."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from narrowgemm_formats import (
    ELEMENTS,
    SCALE_TYPES,
    Format,
    decode_scale,
    float_scale,
    mx_scale,
    pack_nibbles,
    unpack_nibbles,
)

Array = NDArray[Any]

_CHUNK_ELEMENTS = 1 << 18


def row_chunks(rows: int, columns: int, elements: int = _CHUNK_ELEMENTS) -> Iterator[slice]:
    """Slices of about `elements` each, which bound the size of temporaries."""
    step = max(1, elements // max(1, columns))
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


def _as_rows(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _checked_scale(scale: Array, format: Format, shape: tuple[int, ...]) -> Array:
    dtype = np.dtype(SCALE_TYPES[format.scale])
    as_bytes = scale.dtype == np.uint8 and dtype.itemsize == 1
    if scale.dtype != dtype and not as_bytes:
        raise TypeError(f"scale is {scale.dtype}; {format} takes {dtype}")
    return scale.view(dtype).reshape(format.plain_scale_shape(scale.shape, shape))


def _spread(scale: Array, format: Format, shape: tuple[int, ...], rows: slice) -> Array:
    """The float32 scale of each element in some rows of the tensor, counted through its matrices."""
    height = shape[-2] if len(shape) > 1 else 1
    matrix, row = np.divmod(np.arange(rows.start, rows.stop), max(height, 1))
    block_rows, block_columns = format.block
    if block_rows is None:
        index = matrix if scale.size > 1 else np.zeros_like(matrix)
    else:
        index = matrix * -(-height // block_rows) + row // block_rows
    values = decode_scale(_as_rows(scale)[index], format.scale)
    return values if block_columns is None else values.repeat(block_columns, axis=1)[:, : shape[-1]]


@dataclass(frozen=True, init=False)
class Quantized:
    """A plain quantized tensor. `data` holds its bytes, whichever one-byte type they came in."""

    data: NDArray[np.uint8]
    scale: Array
    format: Format

    def __init__(self, data: Array, scale: Array, format: Format | str) -> None:
        if data.dtype.itemsize != 1 or data.ndim == 0:
            raise TypeError(f"data is {data.dtype} {list(data.shape)}; use bytes of shape [..., K]")
        object.__setattr__(self, "data", data.view(np.uint8))
        object.__setattr__(self, "format", Format.of(format))
        object.__setattr__(self, "scale", _checked_scale(np.asarray(scale), self.format, self.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.data.shape[-1] * self.format.per_byte)

    def rows(self, rows: slice, *, scaled: bool = True) -> NDArray[np.float64]:
        """The exact values of some rows, counted through the tensor's matrices."""
        data = _as_rows(self.data)[rows]
        codes = unpack_nibbles(data) if self.format.per_byte == 2 else data
        values = ELEMENTS[self.format.element].values.astype(np.float64)[codes]
        if scaled:
            with np.errstate(invalid="ignore"):
                values *= _spread(self.scale, self.format, self.shape, rows)
        return values


def _group_maxima(x: Array, format: Format) -> NDArray[np.float32]:
    """The largest magnitude under each scale, in the scales' shape. NaN wins."""
    block_rows, block_columns = format.block
    flat = _as_rows(x)
    starts = np.arange(0, x.shape[-1], block_columns) if block_columns else np.zeros(1, np.intp)
    maxima = np.zeros((len(flat), len(starts)), np.uint32)
    for rows in row_chunks(*flat.shape) if x.size else ():
        magnitude_bits = flat[rows].astype(np.float32).view(np.uint32) & np.uint32(0x7FFFFFFF)
        maxima[rows] = np.maximum.reduceat(magnitude_bits, starts, axis=1)
    if block_rows is None:
        return np.array([maxima.max(initial=0)]).view(np.float32)
    maxima = maxima.reshape(*x.shape[:-1], len(starts))
    if block_rows > 1 and x.ndim > 1:
        maxima = np.maximum.reduceat(maxima, np.arange(0, x.shape[-2], block_rows), axis=-2)
    return maxima.view(np.float32)


def quantize(x: Array, format: Format | str, *, scale: Array | None = None, rounding: str | None = None) -> Quantized:
    """Quantize `[..., K]` values, read as float32. `scale` makes it static."""
    format = Format.of(format)
    element, rule = ELEMENTS[format.element], format.scale_rule(rounding)
    data = np.empty(format.data_shape(x.shape), np.uint8)
    dynamic = scale is None
    if scale is None:
        maxima = _group_maxima(x, format)
        scale = mx_scale(maxima, element, rule) if rule else float_scale(maxima, element, format.scale)
    result = Quantized(data, scale, format)
    flat = _as_rows(x)
    for rows in row_chunks(*flat.shape):
        divisor = _spread(result.scale, format, x.shape, rows)
        with np.errstate(all="ignore"):
            codes = element.encode(flat[rows].astype(np.float32) / divisor)
        if dynamic:
            codes *= ~np.isnan(divisor)
        _as_rows(data)[rows] = pack_nibbles(codes) if format.per_byte == 2 else codes
    return result


def dequantize(q: Quantized, dtype: DTypeLike = np.float32) -> Array:
    """The values that `q` stands for. They are exact in float64."""
    values = np.empty(q.shape, dtype)
    flat = _as_rows(values)
    with np.errstate(over="ignore"):
        for rows in row_chunks(*flat.shape):
            flat[rows] = q.rows(rows)
    return values
