"""Gluon names that changed between Triton 3.6 and 3.9."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

_PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


@gluon.jit
def reinterpret(
    buffer: gl.shared_memory_descriptor, TYPE: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.shared_memory_descriptor:
    if _PUBLIC_REINTERPRET:
        view = buffer.reinterpret(TYPE, SHAPE, LAYOUT)
    else:
        view = buffer._reinterpret(TYPE, SHAPE, LAYOUT)
    return view
