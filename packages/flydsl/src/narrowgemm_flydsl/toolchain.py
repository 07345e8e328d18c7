"""Whether the installed FlyDSL can build for a target. Kernel records ask only after their cheaper checks pass."""

import os
from functools import cache
from pathlib import Path

from packaging.version import Version

from narrowgemm.backend import Remediable, Target

VERSIONS = ("0.4.1", "0.5.0")  # exactly these, since we use private names and depend on the code that they generate
_FIRST_WITH_STRICT = "0.5.0"
_ROCM_VARIABLES = ("ROCM_PATH", "ROCM_ROOT", "ROCM_HOME")  # in the order in which MLIR reads them


def _version_rejects(allowed: tuple[str, ...]) -> Remediable | None:
    needs, remedy = f"it needs flydsl {' or '.join(allowed)}", f"pip install flydsl=={allowed[-1]}"
    try:
        import flydsl
    except ImportError as error:
        return Remediable(f"{needs}, which could not be imported ({error}); run {remedy}")
    if Version(flydsl.__version__).public not in allowed:
        return Remediable(
            f"{needs}, and {flydsl.__version__} is installed; run {remedy}, or use an AITER that pins one"
        )
    return None


def _linking_rejects() -> Remediable | None:
    from .flydsl_internals import hip_runtime

    root = next((os.environ[name] for name in _ROCM_VARIABLES if name in os.environ), "/opt/rocm")
    linker = Path(root, "llvm", "bin", "ld.lld")
    if not os.access(linker, os.X_OK):
        return Remediable(
            f"it needs ROCm's linker, and {linker} is not installed; set ROCM_PATH to a ROCm installation, "
            "or to a folder whose llvm/bin/ld.lld is LLVM 19's or newer"
        )
    try:
        hip_runtime()
    except OSError as error:
        return Remediable(f"flydsl cannot load HIP ({error}); install a torch that is built for ROCm 7")
    return None


@cache
def flydsl_rejects(target: Target) -> Remediable | None:
    """Emulating needs no linker and no HIP."""
    allowed = VERSIONS[VERSIONS.index(_FIRST_WITH_STRICT) :] if target.strict else VERSIONS
    return _version_rejects(allowed) or (_linking_rejects() if target.present else None)
