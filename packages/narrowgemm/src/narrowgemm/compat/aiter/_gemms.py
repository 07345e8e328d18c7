"""AITER's GEMMs. Where it has two functions of one name, one function here takes the positional arguments of both.

`dtype` defaults to the type of the output tensor if one is given, and else to bf16.
"""

import warnings

import torch
from torch import Tensor
from torch.nn import functional

from ..._dispatch.settings import current_settings
from ..._tensor.dtypes import as_bytes, check_tensor
from ..._tensor.qtensor import QTensor
from ._arguments import family, matrix, only, row_scaled, unshuffled, wrapped
from ._repacked import product

Dtype = torch.dtype | None


def _multiply(
    a: QTensor, w: QTensor, bias: Tensor | None, dtype: Dtype, y: Tensor | None, activation: str | None = None
) -> Tensor:
    if isinstance(bias, Tensor) and bias.shape == (1, w.shape[0]):
        bias = bias[0]
    if (dtype or getattr(y, "dtype", None)) != torch.int32:
        return product(a, w, bias, dtype, y, activation)
    if (a.format.element, w.format.element) != ("int8", "int8"):
        raise TypeError("dtype is torch.int32, which needs two int8 operands; use a float type")
    truncated = product(a, w, bias, torch.float32, None).to(torch.int32)  # scaled, unlike gemm's raw int32
    if y is not None and (y.dtype, y.shape) != (torch.int32, truncated.shape):
        raise ValueError(f"y is {y.dtype} {list(y.shape)}; use torch.int32 {list(truncated.shape)}")
    return truncated if y is None else y.copy_(truncated)


def _no_tuning(config: object, skip_reduce: object) -> None:
    only("config", config, None)
    only("skip_reduce", skip_reduce, False, None)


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
    *,
    y: Tensor | None = None,
) -> Tensor:
    """8-bit `[M, K]` by `[N, K]`, scaled per row or per tensor. A tensor in the seventh place is the output."""
    if isinstance(splitK, Tensor) and y is None:
        splitK, y = None, splitK
    only("splitK", splitK, None, 0)
    _no_tuning(config, skip_reduce)
    w = row_scaled("WQ", unshuffled("WQ", WQ, "gemm_a8w8_preshuffle"), w_scale)
    return _multiply(row_scaled("XQ", XQ, x_scale), w, bias, dtype, y)


def _tiled_rows(name: str, weight: Tensor, row_bytes: int) -> int:
    """N, for a shuffled weight that is viewed as `[N, B]` or as `[N / 16, 16 B]`."""
    rows, columns = matrix(name, weight).shape
    if row_bytes % 16 or not (columns == 16 * row_bytes or (columns == row_bytes and rows % 16 == 0)):
        raise ValueError(
            f"{name} has shape {[rows, columns]}; use a shuffled [N, {row_bytes}] or [N / 16, {16 * row_bytes}], "
            "with N and the bytes in a row multiples of 16"
        )
    return rows if columns == row_bytes else 16 * rows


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
    only("config", config, None)
    a = row_scaled("x", x, x_scale)
    shape = (_tiled_rows("w", w, a.shape[-1]), a.shape[-1])
    return _multiply(a, row_scaled("w", w, w_scale, "aiter_16x16", shape), bias, dtype, y)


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
        XQ = functional.pad(as_bytes(XQ), (0, padded_k - k)).view(XQ.dtype)
    return gemm_a8w8_preshuffle(XQ, WQ, x_scale, w_scale, bias, dtype)


def gemm_a8w8_blockscale(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: Dtype = None,
    isBpreshuffled: bool | Tensor | None = False,
    config: object = None,
    skip_reduce: bool = False,
    *,
    y: Tensor | None = None,
) -> Tensor:
    """fp8 with scales `[M, K / 128]` and `[N / 128, K / 128]`. A tensor in the sixth place is the output."""
    if isinstance(isBpreshuffled, Tensor) and y is None:
        y, isBpreshuffled = isBpreshuffled, False
    only("isBpreshuffled", isBpreshuffled, False, None)
    _no_tuning(config, skip_reduce)
    for name, operand in (("XQ", XQ), ("WQ", WQ)):
        check_tensor(name, operand, (torch.float8_e4m3fn,))
    w = wrapped("WQ", unshuffled("WQ", WQ, "the weight as it was"), w_scale, "fp8_block128")
    return _multiply(wrapped("XQ", XQ, x_scale, "fp8_group128"), w, None, dtype, y)


def _mx_layout(scale_arch: str | None, device: torch.device) -> str:
    only("scale_arch", scale_arch, None, "gfx950", "gfx1250")
    if (
        scale_arch is None
        and not torch.compiler.is_compiling()
        and current_settings().target_for(device).name == "gfx1250"
    ):
        warnings.warn(
            "the scales are read as shuffle_scale writes them, but on gfx1250 AITER reads 32 x 4 tiles; "
            "pass scale_arch='gfx950' or scale_arch='gfx1250' to say which they are",
            stacklevel=3,
        )
    return f"aiter_{scale_arch or 'gfx950'}"


def gemm_a4w4(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    bias: Tensor | None = None,
    dtype: Dtype = None,
    alpha: float | None = 1.0,
    beta: float | None = 0.0,
    bpreshuffle: bool | None = True,
    apreshuffle: bool | None = False,
    global_A_scale: Tensor | None = None,
    global_B_scale: Tensor | None = None,
    *,
    scale_arch: str | None = None,
) -> Tensor:
    """MXFP4 by MXFP4. `B` is from `shuffle_weight`, and both scales are from `shuffle_scale`."""
    only("alpha", alpha, 1.0, None)
    only("beta", beta, 0.0, None)
    only("global_A_scale", global_A_scale, None)
    only("global_B_scale", global_B_scale, None)
    layout, rows = _mx_layout(scale_arch, matrix("B", B).device), A.view(torch.uint8).reshape(-1, A.shape[-1])
    check_tensor("A", A, (torch.float4_e2m1fn_x2, torch.uint8))
    a = wrapped("A", rows, A_scale, "mxfp4", layout if apreshuffle else f"{layout}_scales")
    if bpreshuffle or bpreshuffle is None:
        w = wrapped("B", B, B_scale, "mxfp4", layout, (_tiled_rows("B", B, rows.shape[1]), a.shape[1]))
    else:
        w = wrapped("B", unshuffled("B", B, "bpreshuffle=True"), B_scale, "mxfp4", f"{layout}_scales")
    return _multiply(a, w, bias, dtype, None).view(*A.shape[:-1], w.shape[0])


def gemm_a8w4_preshuffle(
    A: Tensor,
    B: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    dtype: Dtype = None,
    *,
    activation: str | None = None,
    out: Tensor | None = None,
    scale_arch: str | None = None,
) -> Tensor:
    """MXFP8 by MXFP4, on the operands that Quark gives FlyDSL's A8W4 kernel: shuffled as for `gemm_a4w4`."""
    layout = _mx_layout(scale_arch, matrix("B", B).device)
    a = wrapped("A", matrix("A", A), scale_a, "mxfp8", f"{layout}_scales")
    w = wrapped("B", B, scale_b, "mxfp4", layout, (_tiled_rows("B", B, a.shape[1] // 2), a.shape[1]))
    return _multiply(a, w, bias, dtype, out, activation)


def gemm_afp4wfp4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: Dtype = None,
    y: Tensor | None = None,
    config: object = None,
    skip_reduce: bool = False,
) -> Tensor:
    """MXFP4 by MXFP4, nothing shuffled. The scales are `[M, K / 32]` and `[N, K / 32]`, with any strides."""
    _no_tuning(config, skip_reduce)
    weight = wrapped("w", unshuffled("w", w, "gemm_a4w4"), w_scales, "mxfp4")
    return _multiply(wrapped("x", x, x_scales, "mxfp4"), weight, None, dtype, y)


def gemm_a8wfp4(
    x: Tensor, w: Tensor, y: Tensor, x_scales: Tensor, w_scales: Tensor, dtype: Dtype = None, config: object = None
) -> Tensor:
    """fp8 with a float32 scale per row by MXFP4, nothing shuffled. The output is the third argument."""
    only("config", config, None)
    weight = wrapped("w", unshuffled("w", w, "the weight as it was"), w_scales, "mxfp4")
    return _multiply(row_scaled("x", x, x_scales), weight, None, dtype, y)
