"""The interface for authors of kernels, tests and tuners. See docs/kernels.md."""

from .choice import Choice, dense_operand
from .problems import GemmProblem, Operand, QuantizeProblem, View
from .records import Backend, GemmKernel, Plan, QuantizeKernel, Tensors
from .registry import kernels
from .running import journal
from .settings import pin

__all__ = [
    "Backend",
    "Choice",
    "GemmKernel",
    "GemmProblem",
    "Operand",
    "Plan",
    "QuantizeKernel",
    "QuantizeProblem",
    "Tensors",
    "View",
    "dense_operand",
    "journal",
    "kernels",
    "pin",
]
