"""AITER's fp8 GEMMs with a scale for each block. As in AITER, the scales' type and shape tell the block."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm import Format, QTensor

from ._arguments import Dtype, matrix, multiply, no_tuning, only, plain, tiled_rows, wrapped
from ._orders import PLAIN, TRANSPOSED, check_order

Block = tuple[int, int]


def _formats(scale: str, *blocks: Block) -> list[Format]:
    return [Format(element="e4m3fn", scale=scale, block=block) for block in blocks]


# By whether the scales are float32.
_ACTIVATIONS = {True: _formats("float32", (1, 128)), False: _formats("e8m0", (1, 32), (1, 128))}
_WEIGHTS = {True: _formats("float32", (128, 128)), False: _formats("e8m0", (1, 32), (32, 32), (128, 128))}


def _format_of(name: str, scale: Tensor, shape: Sequence[int], options: dict[bool, list[Format]]) -> Format:
    formats = options[matrix(name, scale).dtype == torch.float32]
    for format in formats:
        if format.scale_shape(shape) == tuple(scale.shape):
            return format
    shapes = " or ".join(str(list(format.scale_shape(shape))) for format in formats)
    raise ValueError(f"{name} has shape {list(scale.shape)}; {scale.dtype} scales of {list(shape)} take {shapes}")


def _activations(x: Tensor, scale: Tensor, transposed: bool | None) -> QTensor:
    """Transposed scales look like a contiguous `[M, groups]` but hold `[groups, M]`, or have those strides already.

    None stands for what AITER's preshuffled GEMM assumes: transposed, unless the groups are of 32.
    """
    format = _format_of("x_scale", scale, matrix("x", x).shape, _ACTIVATIONS)
    transposed = format.block[1] != 32 if transposed is None else transposed
    (rows, groups), column_major = scale.shape, scale.stride(0) == 1
    if rows > 1 and groups > 1 and not column_major:
        check_order("x_scale", scale, TRANSPOSED if transposed else PLAIN)
        if transposed and not scale.is_contiguous():
            raise ValueError(f"x_scale has strides {list(scale.stride())}; use a contiguous or a column-major tensor")
        scale = scale.view(groups, rows).T if transposed else scale
    return wrapped("x", plain("x", x), scale, format)


def _weight(w: Tensor, scale: Tensor, shuffled_k: int | None = None) -> QTensor:
    if shuffled_k is None:
        layout, shape = "plain", tuple(plain("w", matrix("w", w)).shape)
    else:
        layout, shape = "aiter_16x16", (tiled_rows("w", w, shuffled_k), shuffled_k)
    format = _format_of("w_scale", scale, shape, _WEIGHTS)
    return wrapped("w", w, plain("w_scale", scale), format, layout, shape)


def gemm_a8w8_blockscale(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: Dtype = None,
    isBpreshuffled: bool | Tensor | None = False,
    config: object = None,
    skip_reduce: bool = False,
    kernel_type: str | None = None,
    backend: str | None = None,
    *,
    y: Tensor | None = None,
) -> Tensor:
    """Nothing shuffled. A tensor in the sixth place is the output, as in AITER's Triton function of this name."""
    if isinstance(isBpreshuffled, Tensor) and y is None:
        y, isBpreshuffled = isBpreshuffled, False
    only("isBpreshuffled", isBpreshuffled, False, None)
    no_tuning(config, skip_reduce, backend, kernel_type)
    return multiply(_activations(XQ, x_scale, False), _weight(WQ, w_scale), None, dtype, y)


def gemm_a8w8_blockscale_bpreshuffle(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: Dtype = None, out: Tensor | None = None
) -> Tensor:
    """`WQ` is from `shuffle_weight`. For groups of 128, `x_scale` is as `transpose_scale=True` gives it."""
    a = _activations(XQ, x_scale, None)
    return multiply(a, _weight(WQ, w_scale, a.shape[1]), None, dtype, out)


def gemm_a8w8_blockscale_preshuffle(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: Dtype = None,
    y: Tensor | None = None,
    config: object = None,
    skip_reduce: bool = False,
    is_x_scale_tranposed: bool = True,
    kernel_type: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """`w` is from `shuffle_weight`, viewed as `[N / 16, 16 K]` or not. The misspelt keyword is AITER's."""
    no_tuning(config, skip_reduce, backend, kernel_type)
    a = _activations(x, x_scale, bool(is_x_scale_tranposed))
    return multiply(a, _weight(w, w_scale, a.shape[1]), None, dtype, y)


def gemm_afp8wfp8(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: Dtype = None,
    y: Tensor | None = None,
    config: object = None,
    skip_reduce: bool = False,
    x_scale_group_size: int | None = None,
    is_x_scale_transposed: bool = False,
    w_scale_group_size: Block | None = None,
    split_k: int | None = None,
) -> Tensor:
    """e8m0 scales, nothing shuffled. A group size that is given must agree with the scales' shape."""
    no_tuning(config, skip_reduce)
    only("split_k", split_k, None, 1)
    a, weight = _activations(x, x_scales, bool(is_x_scale_transposed)), _weight(w, w_scales)
    stated = {"x_scale_group_size": (a, x_scale_group_size and (1, x_scale_group_size))}
    for name, (q, block) in (stated | {"w_scale_group_size": (weight, w_scale_group_size)}).items():
        if block and [-(-size // step) for size, step in zip(q.shape, block, strict=True)] != list(q.scale.shape):
            raise ValueError(f"{name} gives blocks of {tuple(block)}, but the scales' shape is for {q.format.block}")
    return multiply(a, weight, None, dtype, y)
