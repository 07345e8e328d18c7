"""Helpers that the kernel tests share."""

from .machines import MACHINES, Machine, cuda_target, on
from .operands import Guarded, exact_operand, guarded, guarded_operand, random_operand
from .problems import gemm_problem, quantize_problem
from .runs import checked_gemm, checked_quantize

__all__ = [
    "MACHINES",
    "Guarded",
    "Machine",
    "checked_gemm",
    "checked_quantize",
    "cuda_target",
    "exact_operand",
    "gemm_problem",
    "guarded",
    "guarded_operand",
    "on",
    "quantize_problem",
    "random_operand",
]
