"""Which Triton is installed. Kernel records ask only after their cheaper checks have passed."""

from functools import cache

from packaging.version import Version


@cache
def triton_rejects(minimum: str) -> str | None:
    """Why the installed Triton cannot compile a kernel that needs version `minimum`, if so."""
    try:
        import triton
    except ImportError as error:
        return f"it needs Triton {minimum} or newer, which could not be imported ({error})"
    if Version(triton.__version__).release < Version(minimum).release:
        return f"it needs Triton {minimum} or newer, and {triton.__version__} is installed"
    return None


def portable_rejects(target: str | None) -> str | None:
    """Why the portable kernels cannot run on a target, if so. They need native OCP fp8."""
    if target is None:
        return "the tensors are on the CPU and no target is set"
    if target == "gfx1250":
        return triton_rejects("3.7.1")  # 3.6.0 has no fp8 conversion or WMMA for it, and takes minutes to compile
    if target == "gfx950" or (target.startswith("sm") and int(target[2:]) >= 89):
        return triton_rejects("3.6.0")
    return f"{target} has no OCP fp8 types; use gfx950, gfx1250, or NVIDIA's sm89 or newer"
