"""AITER's 8-bit GEMMs with a scale for each row or tensor."""

import torch
from torch import Tensor
from torch.nn import functional

from ._arguments import Dtype, family, matrix, multiply, no_tuning, only, plain, row_scaled, tiled_rows


def gemm_a8w8(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: Dtype = None,
    splitK: int | Tensor | None = None,
    config: object = None,
    skip_reduce: bool = False,
    backend: str | None = None,
    *,
    y: Tensor | None = None,
) -> Tensor:
    """`[M, K]` by `[N, K]`. A tensor in the seventh place is the output, as in AITER's Triton function of this name."""
    if isinstance(splitK, Tensor) and y is None:
        splitK, y = None, splitK
    only("splitK", splitK, None, 0)
    no_tuning(config, skip_reduce, backend)
    w = row_scaled("WQ", plain("WQ", matrix("WQ", WQ)), w_scale)
    return multiply(row_scaled("XQ", plain("XQ", XQ), x_scale), w, bias, dtype, y)


gemm_a8w8_CK = gemm_a8w8


def gemm_a8w8_per_token_scale(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: Dtype = None,
    y: Tensor | None = None,
    config: object = None,
) -> Tensor:
    """As `gemm_a8w8`, with no bias."""
    no_tuning(config)
    weight = row_scaled("w", plain("w", matrix("w", w)), w_scale)
    return multiply(row_scaled("x", plain("x", x), x_scale), weight, None, dtype, y)


def gemm_a8w8_preshuffle(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: Dtype = None,
    y: Tensor | None = None,
    config: object = None,
) -> Tensor:
    """As `gemm_a8w8`, with `w` from `shuffle_weight`, viewed as `[N / 16, 16 K]` or not."""
    no_tuning(config)
    a = row_scaled("x", plain("x", x), x_scale)
    shape = (tiled_rows("w", w, a.shape[-1]), a.shape[-1])
    return multiply(a, row_scaled("w", w, w_scale, "aiter_16x16", shape), bias, dtype, y)


def gemm_a8w8_bpreshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: Dtype = None,
    check: bool = False,
) -> Tensor:
    """fp8, with `WQ` from `shuffle_weight`, which may have padded K."""
    only("check", check, False)
    if family("WQ", matrix("WQ", WQ).dtype) == "int8":
        raise TypeError("WQ is torch.int8, for which AITER has two shuffles; use fp8, or gemm_a8w8_preshuffle")
    (n, padded_k), k = WQ.shape, matrix("XQ", XQ).shape[1]
    if padded_k > k and (padded_k != 16 * k or w_scale.numel() == n):
        family("XQ", XQ.dtype)
        XQ = functional.pad(plain("XQ", XQ).view(torch.uint8), (0, padded_k - k)).view(XQ.dtype)
    return gemm_a8w8_preshuffle(XQ, WQ, x_scale, w_scale, bias, dtype)
