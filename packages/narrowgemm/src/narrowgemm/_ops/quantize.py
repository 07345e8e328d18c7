"""Quantizing real tensors: describe, choose, launch."""

import torch

from narrowgemm_formats import Format

from .._dispatch.memo import Memo, in_place, signature
from .._dispatch.registry import find_layout
from .._dispatch.running import check_runnable, run
from .._dispatch.select import Choice, choose
from .._dispatch.settings import Settings, current_settings
from .._tensor.dtypes import STORAGE
from .._tensor.qtensor import QTensor, in_layout
from ..backend.operands import View
from ..backend.problems import QuantizeProblem
from .matrices import as_matrices, describe, fold, rows_are_independent

_known: Memo[Choice] = Memo()


def allocate(x: torch.Tensor, format: Format, layout: str, scale: torch.Tensor | None = None) -> QTensor:
    """An unwritten quantized twin of `x`, around the given static scale if any."""
    data_shape, scale_shape = find_layout(layout).stored_shapes(format, x.shape)
    data = x.new_empty(size=data_shape, dtype=STORAGE[format.element])
    if scale is None:
        scale = x.new_empty(size=scale_shape or format.scale_shape(x.shape), dtype=STORAGE[format.scale])
    return QTensor(data, scale, format, layout, None if layout == "plain" else tuple(x.shape))


def _split(x: torch.Tensor, q: QTensor, static: bool) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    if static:
        return {"x": x, "scale": q.scale}, {"data": q.data}
    return {"x": x}, {"data": q.data, "scale": q.scale}


def folded(x: torch.Tensor, q: QTensor) -> tuple[torch.Tensor, QTensor]:
    leading = None if rows_are_independent(q) else x.shape[:-2]
    return fold(x.detach(), leading), as_matrices(q, leading)


def choose_quantizer(x: torch.Tensor, q: QTensor, rounding: str | None, static: bool, settings: Settings) -> Choice:
    target = settings.target_for(x.device)
    return choose(QuantizeProblem(target, View.of(x), q.format, describe(q), rounding, static), settings)


def encode(x: torch.Tensor, format: Format, scale: torch.Tensor | None, rounding: str | None, layout: str) -> QTensor:
    """Arguments are already checked. A static scale comes with the plain layout."""
    settings, static = current_settings(), scale is not None
    key = (signature(x), signature(scale), format.name, rounding, layout, settings)
    q = allocate(x, format, layout, scale)
    known = _known.get(key)
    if known:
        run(known, *_split(x, q, static), settings)
        return q
    if x.numel() == 0:
        if not static:
            q.scale.copy_(torch.ones(()) * (format.scale != "e8m0"))
        return q
    matrices, results = folded(x, q)
    choice = choose_quantizer(matrices, results, rounding, static, settings)
    if choice.problem.out.layout != layout:
        return in_layout(encode(x, format, scale, rounding, choice.problem.out.layout), layout)
    check_runnable(choice, x.device, settings)
    inputs, outputs = _split(matrices, results, static)
    run(choice, inputs, outputs, settings)
    if in_place(_split(x, q, static)[0], inputs):
        _known.remember(key, choice)
    return q
