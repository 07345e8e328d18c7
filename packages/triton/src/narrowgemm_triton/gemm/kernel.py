"""The general GEMM: any pair of formats, any strides, 64-bit offsets."""

import triton
import triton.language as tl

from ..device.epilogue import activate, gated
from ..device.tiles import Strided, addresses
from .operands import Parts, Rows, load_data, load_exponents, load_values, remainder
from .scheduler import Schedule, find_work, source_rows


@triton.jit
def _product(
    a: Rows, w: Rows, A: tl.constexpr, W: tl.constexpr, DOT: tl.constexpr, BK: tl.constexpr, RAW: tl.constexpr
) -> tl.tensor:
    """The scaled product of some rows of each operand, or their `RAW` one."""
    accumulator = tl.zeros((a.index.shape[0], w.index.shape[0]), tl.int32 if tl.int8 == DOT.dtype else tl.float32)
    for k in range(0, a.K, BK):
        if DOT.native:
            partial = tl.dot_scaled(
                load_data(a, k, A, BK), load_exponents(a, k, A, BK), DOT.a_element,
                load_data(w, k, W, BK).T, load_exponents(w, k, W, BK), DOT.w_element,
                None if DOT.scales_each_tile else accumulator,
            )  # fmt: skip
        else:
            a_tile = load_values(a, k, A, DOT.a_carries, DOT.dtype, BK)
            w_tile = load_values(w, k, W, DOT.w_carries, DOT.dtype, BK).T
            if tl.int8 == DOT.dtype:
                partial = tl.dot(a_tile, w_tile, accumulator, out_dtype=tl.int32)
            else:
                partial = tl.dot(a_tile, w_tile, input_precision="ieee")
        if DOT.scales_each_tile:
            a_factor, w_factor = (
                remainder(a, k, A, DOT.a_carries, DOT.dtype),
                remainder(w, k, W, DOT.w_carries, DOT.dtype),
            )
            accumulator = tl.fma(partial, a_factor[:, None] * w_factor[None, :], accumulator)
        elif DOT.native or tl.int8 == DOT.dtype:
            accumulator = partial
        else:
            # Hopper's matrix unit truncates as it adds, which biases a long sum; an fma rounds to nearest.
            accumulator = tl.fma(partial, 1.0, accumulator)
    if not RAW and not DOT.scales_each_tile:
        a_factor = remainder(a, 0, A, DOT.a_carries, DOT.dtype)[:, None]
        w_factor = remainder(w, 0, W, DOT.w_carries, DOT.dtype)[None, :]
        # The smaller factor goes first, so that only a true overflow gives infinity.
        a_first = tl.abs(a_factor) < tl.abs(w_factor)
        accumulator = accumulator.to(tl.float32) * tl.where(a_first, a_factor, w_factor)
        accumulator *= tl.where(a_first, w_factor, a_factor)
    return accumulator


@triton.jit(do_not_specialize=["M", "down"])
def general_gemm(
    a: Parts, w: Parts, out: Strided, bias: Strided, schedule: Schedule,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, down: tl.tensor,
    A: tl.constexpr, W: tl.constexpr, DOT: tl.constexpr, ACTIVATION: tl.constexpr, GATE: tl.constexpr,
    ZERO_REST: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Rows past the end of an operand repeat its last: a mask for each takes more scalar registers than AMD has."""
    OUT: tl.constexpr = out.base.dtype.element_ty
    PAIRED: tl.constexpr = 1 if GATE is None else 2
    work = find_work(schedule, M, down, tl.cdiv(N, BN), BM)
    m, columns = work.first + tl.arange(0, BM), work.column_tile * (BN // PAIRED) + tl.arange(0, BN // PAIRED)
    if (work.first < work.end) & (work.matrix < schedule.matrices):
        n = tl.minimum(work.column_tile * BN + tl.arange(0, BN), N - 1)
        if GATE is not None:
            if not GATE.interleaved:
                n = n // 2 + n % 2 * (N // 2)
        a_rows = Rows(a, work.batch, source_rows(schedule, tl.minimum(m, work.end - 1)), K)
        y = _product(a_rows, Rows(w, work.matrix, n, K), A, W, DOT, BK, tl.int32 == OUT)
        if bias is not None:
            y += tl.load(bias.base + work.matrix * bias.strides[0] + n * bias.strides[1]).to(tl.float32)[None, :]
        if GATE is None:
            y = activate(y, ACTIVATION)
        else:
            g, u = tl.split(y.to(OUT).reshape(BM, BN // 2, 2))
            y = gated(g.to(tl.float32), u.to(tl.float32), GATE)
        tl.store(addresses(out, work.batch, m, columns), y, (m < work.end)[:, None] & (columns < N // PAIRED)[None, :])
    elif ZERO_REST:
        tl.store(addresses(out, work.batch, m, columns), 0, (m < work.end)[:, None] & (columns < N // PAIRED)[None, :])
