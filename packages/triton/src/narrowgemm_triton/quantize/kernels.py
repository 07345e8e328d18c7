"""The portable quantizers. Groups and rows take one pass; any other block, or a static scale, goes in steps."""

import triton
import triton.language as tl

from ..device.elements import decode, encode, encode_e2m1, pack_nibbles
from ..device.pdl import grid_dependency_wait
from ..device.scaling import choose_scale, divide_by_own_scale, is_finite, larger
from ..device.tiles import locate


@triton.jit
def _addresses(base: tl.tensor, strides: tl.tuple, tile: tl.tuple, columns: tl.tensor) -> tl.tensor:
    return base + tile[0] * strides[0] + tile[1][:, None] * strides[1] + columns[None, :] * strides[2]


@triton.jit
def _load(x: tl.tensor, strides: tl.tuple, tile: tl.tuple, K: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    columns = tile[3] + tl.arange(0, COLUMNS)
    return tl.load(_addresses(x, strides, tile, columns), tile[2][:, None] & (columns < K)[None, :], 0)


@triton.jit
def _load_runs(
    x: tl.tensor, strides: tl.tuple, tile: tl.tuple, K: tl.tensor, RUNS: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    return _load(x, strides, tile, K, RUNS * RUN).to(tl.float32).reshape(tile[1].shape[0], RUNS, RUN)


@triton.jit
def _run_addresses(
    base: tl.tensor, strides: tl.tuple, tile: tl.tuple, K: tl.tensor, RUNS: tl.constexpr, RUN: tl.constexpr
) -> tl.tuple:
    """Where one value for each run of the tile goes, and which runs exist."""
    runs = tile[3] // RUN + tl.arange(0, RUNS)
    return _addresses(base, strides, tile, runs), tile[2][:, None] & (runs * RUN < K)[None, :]


@triton.jit
def _store(
    data: tl.tensor, strides: tl.tuple, tile: tl.tuple, row_bytes: tl.tensor, codes: tl.tensor, CODING: tl.constexpr
) -> None:
    codes = codes.reshape(codes.shape[0], codes.shape[1] * codes.shape[2])
    if CODING.per_byte == 2:
        codes = pack_nibbles(codes)
    columns = tile[3] // CODING.per_byte + tl.arange(0, codes.shape[1])
    columns = tl.max_contiguous(tl.multiple_of(columns, codes.shape[1]), codes.shape[1])
    inside = tile[2][:, None] & (columns < row_bytes)[None, :]
    tl.store(_addresses(data, strides, tile, columns), codes.to(tl.uint8), inside)


@triton.jit
def _encode(quotient: tl.tensor, keep: tl.tensor, CODING: tl.constexpr, IN_RANGE: tl.constexpr) -> tl.tensor:
    """Saturated codes, and 0 where `keep` is false."""
    if CODING.element == "e2m1":
        codes = encode_e2m1(quotient, keep)
    else:
        if not IN_RANGE:
            quotient = tl.clamp(quotient, -CODING.largest, CODING.largest)
        codes = encode(tl.where(keep, quotient, 0.0), CODING.element)
    return codes


@triton.jit
def _encode_dynamic(values: tl.tensor, scale_codes: tl.tensor, finite: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """[rows, runs, run] values under the scales that were chosen for them, one to a run."""
    quotient = divide_by_own_scale(values, scale_codes[:, :, None], CODING)
    return _encode(quotient, finite[:, :, None], CODING, CODING.scale == "float32")


@triton.jit(do_not_specialize=["R"])
def quantize_groups(
    x: tl.tensor, x_strides: tl.tuple, data: tl.tensor, data_strides: tl.tuple,
    scale: tl.tensor, scale_strides: tl.tuple, R: tl.tensor, K: tl.tensor, row_bytes: tl.tensor,
    CODING: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each run is one scale's group."""
    grid_dependency_wait(OVERLAP)
    tile = locate(R, K, ROWS, RUNS * RUN)
    values = _load_runs(x, x_strides, tile, K, RUNS, RUN)
    maximum = tl.reduce(tl.abs(values), 2, larger)
    scale_codes = choose_scale(maximum, CODING)
    _store(
        data, data_strides, tile, row_bytes, _encode_dynamic(values, scale_codes, is_finite(maximum), CODING), CODING
    )
    addresses, exists = _run_addresses(scale, scale_strides, tile, K, RUNS, RUN)
    tl.store(addresses, scale_codes, exists)


@triton.jit(do_not_specialize=["R"])
def quantize_rows(
    x: tl.tensor, x_strides: tl.tuple, data: tl.tensor, data_strides: tl.tuple,
    scale: tl.tensor, scale_strides: tl.tuple, R: tl.tensor, K: tl.tensor, row_bytes: tl.tensor,
    CODING: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A row stays in registers as separate runs, since one tensor would round K up to a power of two."""
    grid_dependency_wait(OVERLAP)
    matrix, rows, real, first = locate(R, K, ROWS, RUNS * RUN)
    runs: tl.tuple = ()
    for i in tl.static_range(RUNS):
        runs += (_load_runs(x, x_strides, (matrix, rows, real, tl.full((), i * RUN, tl.int64)), K, 1, RUN),)
    sizes = tl.abs(runs[0])
    for i in tl.static_range(1, RUNS):
        sizes = larger(sizes, tl.abs(runs[i]))
    maximum = tl.reduce(sizes, 2, larger)
    scale_codes = choose_scale(maximum, CODING)
    for i in tl.static_range(RUNS):
        codes = _encode_dynamic(runs[i], scale_codes, is_finite(maximum), CODING)
        _store(data, data_strides, (matrix, rows, real, tl.full((), i * RUN, tl.int64)), row_bytes, codes, CODING)
    addresses, exists = _run_addresses(scale, scale_strides, (matrix, rows, real, first), K, 1, RUN)
    tl.store(addresses, scale_codes, exists)


@triton.jit(do_not_specialize=["R"])
def find_run_maxima(
    x: tl.tensor, x_strides: tl.tuple, maxima: tl.tensor, R: tl.tensor, K: tl.tensor,
    ROWS: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """`maxima` is dense: [batch, R, runs in a row]."""
    tile, across = locate(R, K, ROWS, RUNS * RUN), (K - 1) // RUN + 1
    addresses, exists = _run_addresses(maxima, (R.to(tl.int64) * across, across, 1), tile, K, RUNS, RUN)
    tl.store(addresses, tl.reduce(tl.abs(_load_runs(x, x_strides, tile, K, RUNS, RUN)), 2, larger), exists)


@triton.jit(do_not_specialize=["R", "block_rows"])
def choose_block_scales(
    maxima: tl.tensor, scale: tl.tensor, R: tl.tensor, runs: tl.tensor, block_rows: tl.tensor, block_runs: tl.tensor,
    CODING: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each scale, which covers `block_rows` by `block_runs` of the maxima."""
    down, across = (R - 1) // block_rows + 1, (runs - 1) // block_runs + 1
    band = tl.program_id(0) // across
    top, left = (band % down).to(tl.int64) * block_rows, tl.program_id(0) % across * block_runs
    height, width = tl.minimum(R - top, block_rows), tl.minimum(runs - left, block_runs)
    corner = maxima + ((band // down).to(tl.int64) * R + top) * runs + left
    sizes = tl.zeros((WIDTH,), tl.float32)
    for first in range(0, height * width, WIDTH):
        index = first + tl.arange(0, WIDTH)
        if CODING.block_columns == 0:
            offsets = index
        else:
            offsets = index // width * runs + index % width
        sizes = larger(sizes, tl.load(corner + offsets, index < height * width, 0))
    maximum = tl.reduce(sizes, 0, larger, keep_dims=True)
    tl.store(scale + tl.program_id(0) + tl.arange(0, 1), choose_scale(maximum, CODING))


@triton.jit(do_not_specialize=["R"])
def encode_by_scales(
    x: tl.tensor, x_strides: tl.tuple, data: tl.tensor, data_strides: tl.tuple,
    scale: tl.tensor, scale_strides: tl.tuple, R: tl.tensor, K: tl.tensor, row_bytes: tl.tensor,
    CODING: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, STATIC: tl.constexpr,
) -> None:  # fmt: skip
    """No run straddles two scales."""
    tile = locate(R, K, ROWS, RUNS * RUN)
    matrix, rows, real, first = tile
    starts = first + tl.arange(0, RUNS) * RUN
    blocks = (matrix, rows // max(CODING.block_rows, 1))
    addresses = _addresses(scale, scale_strides, blocks, starts // max(CODING.block_columns, 1))
    scale_codes = tl.load(addresses, real[:, None] & (starts < K)[None, :], 0)
    values, divisor = _load_runs(x, x_strides, tile, K, RUNS, RUN), decode(scale_codes, CODING.scale)
    if STATIC:
        quotient = tl.div_rn(values, divisor[:, :, None])
        codes = _encode(quotient, quotient == quotient, CODING, False)
        if CODING.nan_code != 0:
            codes = tl.where(quotient == quotient, codes, CODING.nan_code)
    else:
        codes = _encode_dynamic(values, scale_codes, divisor == divisor, CODING)
    _store(data, data_strides, tile, row_bytes, codes, CODING)
