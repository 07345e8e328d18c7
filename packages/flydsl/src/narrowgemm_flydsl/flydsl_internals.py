"""Every use of FlyDSL's private names, for the versions that `toolchain.VERSIONS` lists."""

import ctypes
import hashlib
from collections.abc import Hashable, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import flydsl.compiler as flyc
from flydsl._mlir import ir
from flydsl._mlir.dialects import llvm, scf
from flydsl.compiler import jit_executor, jit_function

__all__ = ["assembly", "hip_runtime", "identified", "ir", "llvm", "scf"]

# From 0.5.0 on, FlyDSL traces a function before it looks in its cache, and compiles in a second step.
_TRACES_FIRST = hasattr(jit_function.JitFunction, "_trace")
_TO_ASSEMBLY = "gpu-module-to-binary{format=isa}"


@cache
def _sources_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()


def identified(function: Any, variant: Hashable) -> Any:
    """The jit function, with a key of its own in FlyDSL's cache on disk.

    0.4.1 knows a function by its source and the scalars in its closure, so all of our variants would share one entry.
    """
    return function if _TRACES_FIRST else flyc.compile[{"narrowgemm": f"{variant!r} {_sources_digest()}"}](function)


@cache
def hip_runtime() -> ctypes.CDLL:
    """The library through which FlyDSL launches. HIP's own functions resolve through it, to the copy that it uses."""
    library = ctypes.CDLL(str(Path(jit_executor.__file__).parents[1] / "_mlir/_mlir_libs/libfly_jit_runtime.so"))
    library.hipGetErrorName.restype = ctypes.c_char_p
    return library


def assembly(function: Any, arguments: Sequence[Any]) -> str:
    """FlyDSL's own pipeline, stopped short of the linker."""
    configure = jit_function._pipeline_fragments_for_mode

    def to_assembly(*args: Any, **kwargs: Any) -> Any:
        config = configure(*args, **kwargs)
        config.fragments[-1] = _TO_ASSEMBLY
        return config

    function._ensure_sig()
    hints, compiler = function.compile_hints, jit_function.MlirCompiler
    with (
        patch.object(jit_function, "_pipeline_fragments_for_mode", to_assembly),
        jit_function._create_mlir_context() as context,
        jit_function.CompilationContext.compile_hints(hints),
    ):
        tracing = (context, function._sig, function._sig.bind(*arguments), None)
        if _TRACES_FIRST:
            traced = function._trace(*tracing, execute=False).module
            text, config = compiler.prepare(traced, backend=flyc.get_backend(), compile_hints=hints)
            module = compiler.compile(text, func_name="", config=config)
        else:
            module = function._trace_and_compile(*tracing, execute=False).compiled_module
        return str(jit_function._extract_isa_text(str(module)))
