"""Which kernels an architecture has, and on which formats the gates take each."""

from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from fuzz.survey import declines_for_compiler
from harness import gemm_problem, quantize_problem
from narrowgemm._bench.cases import FLOATS, Case
from narrowgemm._dispatch.registry import find_layout
from narrowgemm.backend import GemmKernel, kernels
from narrowgemm_formats import FORMATS, Format

REPORTS = Path(__file__).parents[2] / "reports"

_COMMON_PAIRS = [
    ("fp8_row", "fp8_row"),
    ("fp8_group128", "fp8_block128"),
    ("int8_row", "int8_row"),
    ("bfloat16", "mxfp4"),
    ("mxfp8", "mxfp4"),
    ("fp8_row", "mxfp4"),
    ("bfloat16", "int4_group128"),
    ("fp8_row", "int4_group128"),
    ("mxfp4", "mxfp4"),
]
_COMMON_FORMATS = ["mxfp4", "fp8_row", "fp8_group128"]
_GEMM_SIZES = {"decode": (16, 4096, 4096), "prefill": (2000, 4096, 4096)}
_QUANTIZER_SIZES = {"prefill": (4096, 0, 7168)}


class GateError(Exception):
    """The gate failed, or could not judge."""


class Subject(NamedTuple):
    kernel: object
    case: Case

    def __str__(self):
        return f"{self.kernel.name}: {self.case}"

    def problem(self, arch):
        kernel, case = self
        if not case.weights:
            return quantize_problem(arch, case.activations, case.m, case.k)
        a = FLOATS.get(case.activations, case.activations)
        a_layout = "plain" if isinstance(a, torch.dtype) else _layout(kernel.activation_layouts, a)
        w_layout = _layout(kernel.weight_layouts, case.weights)
        layouts = {"a_layout": a_layout, "w_layout": w_layout}
        return a_layout and w_layout and gemm_problem(arch, a, case.weights, case.m, case.n, case.k, **layouts)


def _layout(layouts, format):
    return next((name for name in layouts if not find_layout(name).rejects(Format.of(format), (4096, 4096))), None)


def _accepts(subject, arch):
    problem = subject.problem(arch)
    reason = subject.kernel.declines(problem) if problem else "no layout holds it"
    if declines_for_compiler(reason):
        raise GateError(f"{subject.kernel.name} declines for its compiler: {reason}")
    return reason is None


def _subjects_of(kernel, arch, most):
    if isinstance(kernel, GemmKernel):
        common, rare, sizes = _COMMON_PAIRS, product([*FORMATS, *FLOATS], FORMATS), _GEMM_SIZES
    else:
        common, rare, sizes = product(_COMMON_FORMATS, [""]), product(FORMATS, [""]), _QUANTIZER_SIZES

    def accepted(pairs):
        return [pair for pair in pairs if _accepts(Subject(kernel, Case(*pair, *sizes["prefill"])), arch)]

    pairs = accepted(common)[:most] or accepted(rare)[:1]
    return [Subject(kernel, Case(*pair, *size)) for pair in pairs for size in sizes.values()]


def subjects(arch, most):
    """Each kernel on up to `most` pairs of formats; a GEMM both at decode and at prefill."""
    found = [_subjects_of(kernel, arch, most) for kernel in kernels() if kernel.backend != "reference"]
    return [subject for group in found for subject in group]
