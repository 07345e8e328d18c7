"""Which Triton is installed. Kernel records ask only after their cheaper checks have passed."""

from functools import cache

from packaging.version import Version

from narrowgemm.backend import Remediable, Target

_OLDEST = "3.6.0"
_OLDEST_FOR_GFX1250 = "3.7.1"  # 3.6.0 has no fp8 conversion or WMMA for it, and takes minutes to compile
_OLDEST_FOR_STRICT = "3.9.0"  # the first that knows the name gfx1250-strict


@cache
def triton_rejects(minimum: str) -> Remediable | None:
    """Why the installed Triton cannot compile a kernel that needs version `minimum`, if so."""
    needs, remedy = f"it needs Triton {minimum} or newer", f"run pip install 'triton>={minimum}'"
    try:
        import triton
    except ImportError as error:
        return Remediable(f"{needs}, which could not be imported ({error}); {remedy}")
    if Version(triton.__version__).release < Version(minimum).release:
        return Remediable(f"{needs}, and {triton.__version__} is installed; {remedy}, or a torch that brings it")
    return None


def portable_rejects(target: Target) -> str | None:
    """Why the portable kernels cannot run on a target, if so."""
    if target.name is None:
        return "the tensors are on the CPU and no target is set"
    oldest = _OLDEST_FOR_STRICT if target.strict else _OLDEST_FOR_GFX1250 if target.name == "gfx1250" else _OLDEST
    return target.unsupported or triton_rejects(oldest)
