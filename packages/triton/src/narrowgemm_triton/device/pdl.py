"""Programmatic dependent launch (PDL), for the portable kernels when they run on Hopper."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from narrowgemm.backend import Problem

from ..launcher import Launch


@triton.jit
def grid_dependency_wait(PDL: tl.constexpr) -> None:
    """No memory may be touched before this.

    The next kernel is released first, so that a GEMM can prefetch its weights while the one before this still runs.
    Its own wait covers both.
    """
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


def dependent_launch(problem: Problem, function: Any, programs: int, *arguments: Any, warps: int = 4) -> Launch:
    """The launch of a kernel whose last parameter is `PDL`. Its products and sums are each rounded, on every target."""
    pdl = problem.target.name == "sm90"
    options = {"num_warps": warps, "enable_fp_fusion": False} | ({"launch_pdl": True} if pdl else {})
    return Launch(function, (programs,), (*arguments, pdl), options)
