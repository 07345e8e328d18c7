"""Quantizing real tensors: describe, choose, launch."""

import torch

from narrowgemm_formats import Format

from ._dtypes import STORAGE
from ._matrices import as_matrices, describe, fold, rows_are_independent
from ._memo import Memo, in_place, signature
from ._qtensor import QTensor, in_layout
from .backend.choice import Choice, choose
from .backend.problems import QuantizeProblem, View
from .backend.registry import find_layout
from .backend.running import check_runnable, run
from .backend.settings import Settings, current_settings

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
    target, processors = settings.target_for(x.device), settings.processors_for(x.device)
    return choose(QuantizeProblem(target, processors, View.of(x), q.format, describe(q), rounding, static), settings)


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
