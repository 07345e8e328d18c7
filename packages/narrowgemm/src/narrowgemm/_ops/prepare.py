"""Repacking a weight, once, for the fastest kernel on the current target."""

import warnings

import torch

from narrowgemm_formats import DoesNotFitError, Format

from .._dispatch.registry import find_layout
from .._dispatch.select import offers
from .._dispatch.settings import Settings, current_settings
from .._tensor.dtypes import FLOATS, either
from .._tensor.qtensor import QTensor, in_layout
from ..backend.operands import Operand, View, dense_operand
from ..backend.problems import GemmProblem
from ..backend.records import GemmKernel
from .matrices import as_matrices, describe

_TYPICAL_M = 256


def _typical_problem(w: QTensor, activations: Format | torch.dtype, settings: Settings) -> GemmProblem:
    matrices = as_matrices(w, w.shape[:-2])
    batch, n, k = matrices.shape
    shape = (batch, _TYPICAL_M, k)
    a = (
        dense_operand(activations, shape)
        if isinstance(activations, Format)
        else Operand(View.dense(activations, shape))
    )
    out = View.dense(torch.bfloat16 if isinstance(activations, Format) else activations, (batch, _TYPICAL_M, n))
    return GemmProblem(settings.target_for(w.device), batch, _TYPICAL_M, n, k, a, describe(matrices), out)


def prepare(w: QTensor, *, activations: Format | str | torch.dtype) -> QTensor:
    """`w` in the layout of the fastest kernel for these activations, a format or a float dtype.

    With no target, or done twice, it changes nothing. Afterwards `data` and `scale` are opaque.
    """
    if not isinstance(w, QTensor):
        raise TypeError(f"w is a {type(w).__name__}; use a QTensor, from quantize or QTensor.from_parts")
    if len(w.shape) < 2:
        raise ValueError(f"w has shape {list(w.shape)}; use [N, K] or [..., N, K]")
    if not isinstance(activations, torch.dtype):
        activations = Format.of(activations)
    elif activations not in FLOATS:
        raise TypeError(f"activations is {activations}; use a format, or {either(FLOATS)}")
    settings = current_settings()
    if settings.target_for(w.device).name is None or 0 in w.shape:
        return w
    for kernel, reason, _ in offers(_typical_problem(w, activations, settings), settings, by_rank=True):
        if reason:
            continue
        assert isinstance(kernel, GemmKernel)
        if w.layout != "plain" and w.layout in kernel.weight_layouts:
            return w
        layout = next(name for name in kernel.weight_layouts if not find_layout(name).rejects(w.format, w.shape))
        try:
            return in_layout(w, layout)
        except DoesNotFitError as misfit:
            warnings.warn(f"{w!r} takes an exact but slower kernel than {kernel.name}: {misfit}", stacklevel=2)
    return w
