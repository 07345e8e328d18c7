"""Scales and zero points for groups of values, and the values' codes under them, to the reference's bits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_cuda

from ..device.elements import decode, encode, encode_e2m1, pack_nibbles, round_to_integer
from ..device.nvidia import bfloat16_to_mxfp4, round_to_bfloat16_or_zero
from ..device.scaling import choose_nvfp4_scale, choose_scale, divide, is_finite, larger
from ..device.tiles import addresses
from .prologue import rounded
from .windows import Window, groups, within

_ONE = tl.constexpr(0x3F800000)  # as a float32


class Output(NamedTuple):
    """The quantized tensor's parts, each a `Strided` or None. `row_bytes` is apart from K for its divisibility."""

    data: Any
    scale: Any
    zero_point: Any
    global_scale: Any
    row_bytes: Any


class Scales(NamedTuple):
    """[rows, groups] each. `codes` are stored scales, and a group that is not `finite` has elements of 0."""

    codes: Any
    zero_point: Any
    finite: Any


@triton.jit
def sizes(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """What a scale follows the maxima of: magnitudes, or with a zero point how far values lie above 0 and below it."""
    return (larger(values, 0.0), larger(-values, 0.0)) if FORMAT.zero_point else (tl.abs(values),)


@triton.jit
def global_scale(out: Output, window: Window) -> tl.tensor:
    """[rows, 1]; 1 for a format with none."""
    if out.global_scale is None:
        scale = tl.full((1, 1), 1.0, tl.float32)
    else:
        scale = tl.load(
            addresses(out.global_scale, window.matrix, window.rows, tl.arange(0, 1)), window.real[:, None], 1
        )
    return scale


@triton.jit
def choose_scales(maxima: tl.tuple, global_scale: tl.tensor, FORMAT: tl.constexpr) -> Scales:
    """For the maxima of `sizes`."""
    maximum, zero_point = maxima[0], tl.zeros(maxima[0].shape, tl.int8)
    if FORMAT.zero_point:
        maximum = maxima[0] * 0.5 + maxima[1] * 0.5
    if FORMAT.global_scale:
        codes = choose_nvfp4_scale(maximum, global_scale)
    else:
        codes = choose_scale(maximum, FORMAT)
    if FORMAT.zero_point:
        steps = tl.minimum(tl.div_rn(maxima[1], decode(codes, FORMAT.scale)), 2 * FORMAT.largest + 1)
        zero_point = tl.where(is_finite(maximum), round_to_integer(steps) - (FORMAT.largest + 1), 0.0).to(tl.int8)
    return Scales(codes, zero_point, is_finite(maximum))


@triton.jit
def load_scales(out: Output, window: Window, FORMAT: tl.constexpr, RUN: tl.constexpr, GROUP: tl.constexpr) -> Scales:
    if FORMAT.block_columns == 0:  # every thread of a row then shares one load and one reciprocal
        window = Window(window.matrix, window.rows, window.real, tl.zeros((), tl.int64), window.K, window.whole)
    entries, exist = groups(out.scale, window, RUN, GROUP, FORMAT.block_rows, FORMAT.block_columns)
    codes, zero_point = tl.load(entries, exist, 0), tl.zeros(exist.shape, tl.int8)
    if FORMAT.zero_point:
        zero_point = tl.load(
            groups(out.zero_point, window, RUN, GROUP, FORMAT.block_rows, FORMAT.block_columns)[0], exist, 0
        )
    scale = decode(codes, FORMAT.scale)
    return Scales(codes, zero_point, scale == scale)


@triton.jit
def store_scales(out: Output, window: Window, scales: Scales, FORMAT: tl.constexpr, RUN: tl.constexpr) -> None:
    """The first row of each block stores its scale."""
    GROUP: tl.constexpr = RUN // scales.codes.shape[1]
    entries, exist = groups(out.scale, window, RUN, GROUP, FORMAT.block_rows, FORMAT.block_columns)
    if FORMAT.block_rows > 1:
        exist &= (window.rows % FORMAT.block_rows == 0)[:, None]
    tl.store(entries, scales.codes, exist)
    if FORMAT.zero_point:
        entries = groups(out.zero_point, window, RUN, GROUP, FORMAT.block_rows, FORMAT.block_columns)[0]
        tl.store(entries, scales.zero_point, exist)


@triton.jit
def store_tiled_scales(out: Output, window: Window, codes: tl.tensor, TILING: tl.constexpr, RUN: tl.constexpr) -> None:
    """With the padding of the layout's last tiles, which the grid covers."""
    GROUP: tl.constexpr = RUN // codes.shape[1]
    rows, columns = window.rows[:, None], (window.first // GROUP + tl.arange(0, RUN // GROUP))[None, :]
    stored_columns = out.scale.strides[1]
    offsets = rows // TILING.rows * TILING.rows * stored_columns + columns // TILING.columns * (
        TILING.rows * TILING.columns
    )
    DIGITS: tl.constexpr = TILING.count
    for i in tl.static_range(DIGITS):
        index = rows if TILING.digits[i].of_row else columns
        offsets += index // TILING.digits[i].unit % TILING.digits[i].base * TILING.digits[i].stride
    codes = tl.where(window.real[:, None] & (columns * GROUP < window.K), codes, TILING.fill)
    tl.store(out.scale.base + window.matrix * out.scale.strides[0] + offsets, codes, columns < stored_columns)


@triton.jit
def _saturated(quotient: tl.tensor, keep: tl.tensor, FORMAT: tl.constexpr, IN_RANGE: tl.constexpr) -> tl.tensor:
    """Codes, and 0 where `keep` is false."""
    if FORMAT.element == "e2m1":
        codes = encode_e2m1(quotient, keep)
    else:
        if not (IN_RANGE or (is_cuda() and FORMAT.nan_code != 0)):
            quotient = tl.clamp(quotient, -FORMAT.largest, FORMAT.largest)
        codes = encode(tl.where(keep, quotient, 0.0), FORMAT.element)
    return codes


@triton.jit
def _static_codes(quotient: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if is_cuda() and FORMAT.nan_code != 0:  # its conversion to fp8 saturates, and gives our code for NaN
        codes = encode(quotient, FORMAT.element)
    else:
        codes = _saturated(quotient, quotient == quotient, FORMAT, False)
        if FORMAT.nan_code != 0:
            codes = tl.where(quotient == quotient, codes, FORMAT.nan_code)
    return codes


@triton.jit
def _codes(
    values: tl.tensor, scales: Scales, global_scale: tl.tensor, FORMAT: tl.constexpr, STATIC: tl.constexpr
) -> tl.tensor:
    """Of [rows, groups, group] values."""
    stored, keep = scales.codes[:, :, None], scales.finite[:, :, None]
    OWN: tl.constexpr = FORMAT.scale == "float32" and not STATIC
    if FORMAT.scale == "e8m0" and not STATIC:
        quotient = values * ((254 - stored.to(tl.int32)) << 23).to(tl.float32, bitcast=True)
    else:
        quotient = divide(values, decode(stored, FORMAT.scale) * global_scale[:, :, None], OWN)
    if FORMAT.zero_point:
        shifted = round_to_integer(quotient) + scales.zero_point[:, :, None].to(tl.float32)
        codes = _saturated(tl.clamp(shifted, -FORMAT.largest - 1, FORMAT.largest), keep, FORMAT, True)
    elif STATIC or FORMAT.global_scale:
        codes = _static_codes(quotient, FORMAT)
    else:
        codes = _saturated(quotient, keep, FORMAT, OWN)
    return codes


@triton.jit
def store_elements(
    out: Output, window: Window, run: tl.tensor, scales: Scales, FORMAT: tl.constexpr, STATIC: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = run.shape[0]
    GROUPS: tl.constexpr = scales.codes.shape[1]
    BYTES: tl.constexpr = run.shape[1] // FORMAT.per_byte
    OWN_MXFP4: tl.constexpr = FORMAT.element == "e2m1" and FORMAT.scale == "e8m0" and not STATIC
    if OWN_MXFP4 and STEPS.from_bfloat16 and cuda_capability_geq(9):
        data = bfloat16_to_mxfp4(run.reshape(ROWS, GROUPS, run.shape[1] // GROUPS), scales.codes)
    else:
        values = run.reshape(ROWS, GROUPS, run.shape[1] // GROUPS)
        OWN_FLOAT32: tl.constexpr = FORMAT.scale == "float32" and not STATIC and not FORMAT.zero_point
        if OWN_FLOAT32 and tl.bfloat16 == STEPS.rounds_to and is_cuda():  # zeros under a scale of 1 need no select
            values = round_to_bfloat16_or_zero(values, scales.finite[:, :, None])
            finite = tl.full(scales.finite.shape, True, tl.int1)
            scales = Scales(tl.where(scales.finite, scales.codes, _ONE), scales.zero_point, finite)
        else:
            values = rounded(values, STEPS.rounds_to)
        data = _codes(values, scales, global_scale(out, window), FORMAT, STATIC).reshape(run.shape)
        if FORMAT.per_byte == 2:
            data = pack_nibbles(data)
    columns = window.first // FORMAT.per_byte + tl.arange(0, BYTES)
    columns = tl.max_contiguous(tl.multiple_of(columns, BYTES), BYTES)
    entries = addresses(out.data, window.matrix, window.rows, columns)
    tl.store(entries, data.to(tl.uint8), within(window, columns, out.row_bytes))
