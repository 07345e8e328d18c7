"""Runs Triton, Gluon and FlyDSL kernels for AMD gfx950 and gfx1250 on a CPU, and checks every access."""

from ._errors import CompileError, Fault, Unsupported
from ._records import Counts, Launch, Limits
from ._session import Run, active_target, emulate, read_only
from ._standalone import run_assembly

__all__ = [
    "CompileError",
    "Counts",
    "Fault",
    "Launch",
    "Limits",
    "Run",
    "Unsupported",
    "active_target",
    "emulate",
    "read_only",
    "run_assembly",
]
