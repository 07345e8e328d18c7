"""Programmatic dependent launch, for the portable kernels when they run on Hopper."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow_predecessor(OVERLAP: tl.constexpr) -> None:
    """Hopper can start a kernel early. Releasing the next one lets a GEMM fetch its weights meanwhile."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
