"""The interface for authors of kernels, tests and tuners. See docs/kernels.md."""

from .._dispatch.registry import kernels
from .._dispatch.running import journal
from .._dispatch.select import Choice
from .._dispatch.settings import pin
from .operands import Operand, View, dense_operand
from .problems import (
    CombineProblem,
    Epilogue,
    GemmProblem,
    Normalization,
    Problem,
    Prologue,
    QuantizeProblem,
    RouteProblem,
    Slots,
    TileScheduler,
)
from .records import Backend, CombineKernel, GemmKernel, Kernel, Plan, QuantizeKernel, Remediable, RouteKernel, Tensors
from .targets import Target

__all__ = [
    "Backend",
    "Choice",
    "CombineKernel",
    "CombineProblem",
    "Epilogue",
    "GemmKernel",
    "GemmProblem",
    "Kernel",
    "Normalization",
    "Operand",
    "Plan",
    "Problem",
    "Prologue",
    "QuantizeKernel",
    "QuantizeProblem",
    "Remediable",
    "RouteKernel",
    "RouteProblem",
    "Slots",
    "Target",
    "Tensors",
    "TileScheduler",
    "View",
    "dense_operand",
    "journal",
    "kernels",
    "pin",
]
