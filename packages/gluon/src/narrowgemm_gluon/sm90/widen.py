"""A first pass for activations that wgmma cannot read as they lie: another type, or rows that TMA cannot address."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from narrowgemm_triton.elements import decode
from narrowgemm_triton.tiles import load_codes, load_scales, locate


@triton.jit(do_not_specialize=["M"])
def widen_activations(
    data: tl.tensor, strides: tl.tuple, scale: tl.tensor, scale_strides: tl.tuple, out: tl.tensor,
    M: tl.tensor, K: tl.tensor, pitch: tl.tensor,
    CODING: tl.constexpr, CONVERT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Into dense rows of `pitch` elements. MX scales are folded in, which bf16 holds exactly."""
    if OVERLAP:  # the GEMM that follows waits for this kernel, so it may start even before this one's predecessor ends
        gdc_launch_dependents()
        gdc_wait()
    matrix, rows, real, first = locate(M, K, ROWS, COLUMNS)
    values = load_codes(data, strides, (matrix, rows, real), first, K, CODING, COLUMNS)
    if CONVERT:
        values = decode(values, CODING.element)
        if CODING.scale == "e8m0":
            scales = load_scales(scale, scale_strides, (matrix, rows, real), first, K, CODING, COLUMNS // 32, 32)
            values = (values.reshape(ROWS, COLUMNS // 32, 32) * scales[:, :, None]).reshape(ROWS, COLUMNS)
        values = values.to(out.dtype.element_ty)
    columns = first + tl.arange(0, COLUMNS)
    addresses = out + (matrix * M + rows)[:, None] * pitch + columns[None, :]
    tl.store(addresses, values.to(out.dtype.element_ty, bitcast=True), real[:, None] & (columns < pitch)[None, :])
