"""A module for each kind of call: how its cases are drawn, where their tensors lie, and what their results must be."""

from harness.usages import gpu_kernels
from narrowgemm.backend import CombineKernel, GemmKernel, QuantizeKernel, RouteKernel

from .combine import CombineCase
from .gemm import GemmCase
from .layer import LAYER, LayerCase
from .quantize import QuantizeCase
from .route import RouteCase

_KINDS = {
    GemmKernel: GemmCase,
    QuantizeKernel: QuantizeCase,
    RouteKernel: RouteCase,
    CombineKernel: CombineCase,
    type(LAYER): LayerCase,
}


def subjects():
    """Every kernel that runs on a GPU, and the experts layer as a whole."""
    return [*gpu_kernels(), LAYER]


def kind_of(subject):
    return next(case for kind, case in _KINDS.items() if isinstance(subject, kind))
