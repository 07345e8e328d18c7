"""Where no kernel reads a preshuffled weight as it is, a repacked copy is kept for as long as the weight lives."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._dispatch.settings import current_settings
from ..._ops import library as _ops
from ..._ops.api import gemm
from ..._ops.explain import explain
from ..._ops.gemm import multiply
from ..._ops.gemm_checks import Options, check_types
from ..._ops.prepare import prepare
from ..._tensor.dtypes import as_bytes
from ..._tensor.qtensor import QTensor


@dataclass
class _Copy:
    """`weight` is None if a kernel reads the original. `versions` is None when the copy is known to be stale."""

    weight: QTensor | None
    versions: tuple[int, ...] | None = None
    watchers: Sequence[Any] = ()


_copies: dict[Hashable, _Copy] = {}


def weights_changed() -> None:
    """Have every repacked copy made again at its next call.

    Needed after a write to a preshuffled weight that torch does not count, such as one through `.data`.
    """
    for copy in list(_copies.values()):
        copy.versions = None


def _repack(a: QTensor, w: QTensor) -> QTensor:
    """Shuffled scales are repacked with the data. Others stay the caller's, so the copy must be plain."""
    with torch.inference_mode(False):
        plain = w.plain()
        repacked = (
            prepare(plain, activations=a.format) if w.format.scale == "e8m0" else replace(plain, scale=w.scale[:0])
        )
        return replace(repacked, data=repacked.data.clone(), scale=repacked.scale.clone())


def _refresh(copy: _Copy, fresh: QTensor) -> None:
    """In place, since a CUDA graph may hold the copy's address."""
    if copy.weight is None or copy.weight.layout != fresh.layout:
        copy.weight = fresh
    else:
        as_bytes(copy.weight.data).copy_(as_bytes(fresh.data))
        as_bytes(copy.weight.scale).copy_(as_bytes(fresh.scale))
    if fresh.data.is_cuda:
        torch.cuda.current_stream(fresh.device).synchronize()  # later calls may come on any stream


def _readable(a: QTensor, w: QTensor) -> QTensor:
    sources = (w.data, w.scale) if w.format.scale == "e8m0" else (w.data,)
    places = tuple((id(source.untyped_storage()), source.data_ptr(), source.stride()) for source in sources)
    key = (places, w.device, w.shape, w.format.name, w.layout, a.format.name, current_settings())
    copy = _copies.get(key)
    if copy is not None and copy.weight is None:
        return w
    versions = tuple(0 if source.is_inference() else source._version for source in sources)
    if copy is None or copy.versions != versions:
        if w.data.numel() == 0 or a.data.numel() == 0 or (w.data.is_cuda and torch.cuda.is_current_stream_capturing()):
            return w
        copy = copy or _Copy(None)
        if copy.weight is not None or "w" in explain(a, w).converts:
            _refresh(copy, _repack(a, w))
        copy.watchers = [weakref.ref(part.untyped_storage(), lambda _: _copies.pop(key, None)) for part in sources]
        copy.versions, _copies[key] = versions, copy
    if copy.weight is None:
        return w
    return copy.weight if len(sources) == 2 else QTensor(copy.weight.data, w.scale, w.format)


@torch.library.custom_op("narrowgemm::gemm_preshuffled", mutates_args=(), schema=f"({_ops.GEMM_ARGUMENTS}) -> Tensor")
def gemm_preshuffled(*flat: Any) -> torch.Tensor:
    a, w, bias, out, options = _ops.gemm_call(flat, None)
    assert isinstance(a, QTensor)
    return multiply(a, _readable(a, w), bias, out, options)


gemm_preshuffled.register_fake(_ops.gemm_result)


def product(
    a: QTensor,
    w: QTensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype | None,
    out: torch.Tensor | None,
    activation: str | None = None,
) -> torch.Tensor:
    """`gemm`, without repacking `w` on every call."""
    if w.layout == "plain" or not _ops.is_traced(a.data):
        weight = w if w.layout == "plain" else _readable(a, w)
        return gemm(a, weight, bias=bias, activation=activation, out_dtype=dtype, out=out)
    options = Options(activation, dtype or (None if out is None else out.dtype))
    check_types(a, w, bias, out, options)
    detached = None if bias is None else bias.detach()
    y: torch.Tensor = gemm_preshuffled(*_ops.flattened(a), *_ops.flattened(w), detached, *options)
    return y if out is None else out.copy_(y)
