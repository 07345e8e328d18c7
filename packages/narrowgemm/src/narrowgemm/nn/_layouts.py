"""The layout in which a layer quantizes its activations, so that nothing has to shuffle them afterwards."""

import torch

from narrowgemm_formats import Format

from .._dispatch.registry import find_layout
from .._dispatch.select import choose
from .._dispatch.settings import current_settings
from .._ops.prepare import _typical_problem
from .._tensor.qtensor import QTensor
from ..backend import GemmKernel, QuantizeProblem, View, dense_operand


def activation_layout(weight: QTensor, activations: Format | None, dtype: torch.dtype) -> str:
    """The GEMM's favourite if the best quantizer writes it directly, else plain."""
    settings = current_settings()
    if (
        activations is None
        or activations.block[0] != 1
        or 0 in weight.shape
        or not settings.target_for(weight.device).name
    ):
        return "plain"
    problem = _typical_problem(weight, activations, None, False, settings)
    try:
        kernel = choose(problem, settings).kernel
        assert isinstance(kernel, GemmKernel)
        shape = (1, problem.m, problem.k)
        layout = next(name for name in kernel.activation_layouts if not find_layout(name).rejects(activations, shape))
        x, out = View.dense(dtype, shape), dense_operand(activations, shape, layout)
        quantizing = QuantizeProblem(problem.target, x, activations, out, activations.scale_rule(None))
        return layout if choose(quantizing, settings).problem.out.layout == layout else "plain"
    except ValueError:  # no kernel serves this layer here, which its first call will explain
        return "plain"
