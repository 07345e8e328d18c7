"""The general GEMM: any pair of formats, any strides, 64-bit offsets.

Each scale splits into a power of two, folded exactly into its elements, and a remainder that multiplies
the sum. The matrix unit so sees products of nearly their true size, and overflows only where they do.
"""

import triton
import triton.language as tl

from ..device.elements import decode
from ..device.epilogue import activate
from ..device.tiles import load_codes, load_scales

_BAND = tl.constexpr(8)  # tiles down M that run together, so that they share weights in the cache


@triton.jit
def _power_of_two(scale: tl.tensor) -> tl.tensor:
    exponent = scale.to(tl.int32, bitcast=True) & 0x7F800000
    return tl.maximum(exponent, 0x00800000).to(tl.float32, bitcast=True)


@triton.jit
def _lines(matrix: tl.tensor, rows: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Rows past the end repeat the last one, since a mask for each takes more scalar registers than AMD has."""
    return matrix, tl.minimum(rows, count - 1), tl.full(rows.shape, True, tl.int1)


@triton.jit
def _remainder(
    operand: tl.tuple, lines: tl.tuple, k: tl.tensor, K: tl.tensor, CODING: tl.constexpr, DOT: tl.constexpr
) -> tl.tensor:
    """[rows]: the part of each row's scale at `k` that its elements do not carry."""
    FOLDED: tl.constexpr = tl.bfloat16 == DOT or tl.float32 == DOT
    if CODING.scale == "none" or (FOLDED and CODING.scale == "e8m0"):
        remainder = tl.full(lines[1].shape, 1.0, tl.float32)
    else:
        remainder = load_scales(operand[2], operand[3], lines, k, K, CODING, 1, 1).reshape(lines[1].shape)
        if FOLDED:
            remainder = tl.div_rn(remainder, _power_of_two(remainder))
    return remainder


@triton.jit
def _load_tile(
    operand: tl.tuple,
    lines: tl.tuple,
    k: tl.tensor,
    K: tl.tensor,
    CODING: tl.constexpr,
    DOT: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    tile = load_codes(operand[0], operand[1], lines, k, K, CODING, BK)
    if tl.int8 == DOT:
        tile = tile.to(tl.int8, bitcast=True)
    elif CODING.scale != "none":
        tile = decode(tile, CODING.element)
        if tl.float16 != DOT:
            LOWEST_BIT: tl.constexpr = CODING.block_columns & -CODING.block_columns
            RUN: tl.constexpr = BK if LOWEST_BIT == 0 else min(BK, LOWEST_BIT)
            power = load_scales(operand[2], operand[3], lines, k, K, CODING, BK // RUN, RUN)
            if CODING.scale != "e8m0":
                power = _power_of_two(power)
            tile = (tile.reshape(tile.shape[0], BK // RUN, RUN) * power[:, :, None]).reshape(tile.shape[0], BK)
        tile = tile.to(DOT)
    return tile


@triton.jit(do_not_specialize=["M"])
def general_gemm(
    a_data: tl.tensor, a_strides: tl.tuple, a_scale: tl.tensor, a_scale_strides: tl.tuple, A: tl.constexpr,
    w_data: tl.tensor, w_strides: tl.tuple, w_scale: tl.tensor, w_scale_strides: tl.tuple, W: tl.constexpr,
    out: tl.tensor, out_strides: tl.tuple, bias: tl.tensor, bias_strides: tl.tuple, ACTIVATION: tl.constexpr,
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    DOT: tl.constexpr, SCALE_EACH_STEP: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    down, across = ((M - 1) // BM + 1).to(tl.int32), (N - 1) // BN + 1
    matrix, tile = (tl.program_id(0) // (down * across)).to(tl.int64), tl.program_id(0) % (down * across)
    band_top, in_band = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
    band_height = tl.minimum(down - band_top, _BAND)
    m = (band_top + in_band % band_height).to(tl.int64) * BM + tl.arange(0, BM)
    n = (in_band // band_height).to(tl.int64) * BN + tl.arange(0, BN)
    a, a_lines = (a_data, a_strides, a_scale, a_scale_strides), _lines(matrix, m, M)
    w, w_lines = (w_data, w_strides, w_scale, w_scale_strides), _lines(matrix, n, N)

    total = tl.zeros((BM, BN), tl.int32 if tl.int8 == DOT else tl.float32)
    for k in range(0, K, BK):
        a_tile, w_tile = _load_tile(a, a_lines, k, K, A, DOT, BK), _load_tile(w, w_lines, k, K, W, DOT, BK)
        if tl.int8 == DOT:
            total = tl.dot(a_tile, w_tile.T, total, out_dtype=tl.int32)
        else:
            # Matrix units truncate as they add, which biases a long sum; an fma rounds to nearest.
            step = tl.dot(a_tile, w_tile.T, input_precision="ieee")
            factor = 1.0
            if SCALE_EACH_STEP:
                factor = _remainder(a, a_lines, k, K, A, DOT)[:, None] * _remainder(w, w_lines, k, K, W, DOT)[None, :]
            total = tl.fma(step, factor, total)

    if out.dtype.element_ty != tl.int32:
        total = total.to(tl.float32)
        if not SCALE_EACH_STEP:
            left, right = _remainder(a, a_lines, 0, K, A, DOT)[:, None], _remainder(w, w_lines, 0, K, W, DOT)[None, :]
            # The smaller factor goes first, so that only a true overflow gives infinity.
            left_first = tl.abs(left) < tl.abs(right)
            total = total * tl.where(left_first, left, right) * tl.where(left_first, right, left)
        if bias is not None:
            total += tl.load(bias + matrix * bias_strides[0] + n * bias_strides[1], n < N, 0).to(tl.float32)[None, :]
        total = activate(total, ACTIVATION)
    offsets = matrix * out_strides[0] + m[:, None] * out_strides[1] + n[None, :] * out_strides[2]
    tl.store(out + offsets, total.to(out.dtype.element_ty), (m < M)[:, None] & (n < N)[None, :])
