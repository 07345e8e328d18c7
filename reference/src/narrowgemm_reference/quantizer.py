"""Quantizing: the bytes that every back end must give."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from narrowgemm_formats import (
    ELEMENTS,
    Format,
    decode_scale,
    float_scale,
    mx_scale,
    nvfp4_global_scale,
    nvfp4_scale,
    pack_nibbles,
)

from .arrays import Array
from .quantized import Quantized, as_rows, checked_global_scale, row_chunks

_ROWS = Format.of("fp8_row")


def _group_maxima(x: Array, format: Format, of: Callable[[Array], Array] = np.asarray) -> NDArray[np.float32]:
    """The largest magnitude of `of(x)` under each scale, in the scales' shape. NaN wins."""
    block_rows, block_columns = format.block
    flat = as_rows(x)
    starts = np.arange(0, x.shape[-1], block_columns) if block_columns else np.zeros(1, np.intp)
    maxima = np.zeros((len(flat), len(starts)), np.uint32)
    for rows in row_chunks(*flat.shape) if x.size else ():
        magnitude_bits = of(flat[rows].astype(np.float32)).view(np.uint32) & np.uint32(0x7FFFFFFF)
        maxima[rows] = np.maximum.reduceat(magnitude_bits, starts, axis=1)
    if block_rows is None:
        return np.array([maxima.max(initial=0)]).view(np.float32)
    maxima = maxima.reshape(*x.shape[:-1], len(starts))
    if block_rows > 1 and x.ndim > 1:
        maxima = np.maximum.reduceat(maxima, np.arange(0, x.shape[-2], block_rows), axis=-2)
    return maxima.view(np.float32)


def _global_scale(x: Array) -> Array:
    by_row = _group_maxima(x, _ROWS, lambda values: np.where(np.isfinite(values), values, np.float32(0)))
    by_matrix = by_row.max(axis=-2, keepdims=True, initial=0) if x.ndim > 2 else np.array([by_row.max(initial=0)])
    return nvfp4_global_scale(by_matrix)


def _scale_and_zero_point(x: Array, format: Format) -> tuple[Array, Array]:
    """Each group's range, widened to include 0, spans all codes. Halving its ends keeps it finite."""
    least, greatest = ELEMENTS[format.element].integer_range
    above = _group_maxima(x, format, lambda values: values.clip(min=0))
    below = _group_maxima(x, format, lambda values: values.clip(max=0))
    with np.errstate(all="ignore"):
        scale = float_scale(above / np.float32(2) + below / np.float32(2), (greatest - least) / 2, format.scale)
        zero_point = (least + np.rint(below / decode_scale(scale, format.scale))).clip(max=greatest)
    return scale, np.nan_to_num(zero_point).astype(np.int8)


def encode(x: Array, q: Quantized, *, static: bool) -> Quantized:
    """`x` under the scales and zero points of `q`. A dynamic scale that is NaN gives bytes of 0."""
    element, flat, data = ELEMENTS[q.format.element], as_rows(x), np.empty(q.data.shape, np.uint8)
    for rows in row_chunks(*flat.shape):
        with np.errstate(all="ignore"):
            divisor = q.scales(rows).astype(np.float32)
            quotient = flat[rows].astype(np.float32) / divisor
            if q.zero_point is None:
                codes = element.encode(quotient)
            else:
                shifted = (np.rint(quotient) + q.spread(q.zero_point, rows)).clip(*element.integer_range)
                codes = shifted.astype(np.int8).view(np.uint8) & np.uint8((1 << element.bits) - 1)
        if not static:
            codes *= ~np.isnan(divisor)
        as_rows(data)[rows] = pack_nibbles(codes) if q.format.per_byte == 2 else codes
    return Quantized(data, q.scale, q.format, zero_point=q.zero_point, global_scale=q.global_scale)


def quantize(
    x: Array,
    format: Format | str,
    *,
    scale: Array | None = None,
    rounding: str | None = None,
    global_scale: Array | None = None,
) -> Quantized:
    """Quantize `[..., K]` values, read as float32. `scale` and `global_scale` each make that part static."""
    format = Format.of(format)
    element, rule, static, zero_point = ELEMENTS[format.element], format.scale_rule(rounding), scale is not None, None
    no_data = np.broadcast_to(np.uint8(0), format.data_shape(x.shape))
    if format.zero_point and static:
        raise ValueError(f"scale was given, but {format} finds each scale with its zero point; leave it out")
    if format.global_scale and global_scale is None:
        global_scale = _global_scale(x)
    global_scale = checked_global_scale(global_scale, format, x.shape)
    if format.zero_point:
        scale, zero_point = _scale_and_zero_point(x, format)
    elif scale is None:
        maxima = _group_maxima(x, format)
        if global_scale is not None:
            scale = nvfp4_scale(maxima, global_scale)
        else:
            scale = mx_scale(maxima, element, rule) if rule else float_scale(maxima, element.largest, format.scale)
    return encode(x, Quantized(no_data, scale, format, zero_point=zero_point, global_scale=global_scale), static=static)
