"""What the AMD kernels need of Gluon beyond its public language, and all that differs between Triton 3.8 and 3.9."""

from typing import Any, TypeVar, dataclass_transform

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.core import builtin, extern_elementwise

from narrowgemm_triton.toolchain import triton_rejects

TRITON_3_9 = gl.constexpr(triton_rejects("3.9.0") is None)

_Fields = TypeVar("_Fields")


@dataclass_transform(frozen_default=True)
def aggregate(fields: type[_Fields]) -> type[_Fields]:
    """Gluon's own, with the constructor that it makes shown to type checkers."""
    made: type[_Fields] = gluon.aggregate(fields)
    return made


@builtin
def intrinsic(name: gl.constexpr, operands: gl.tuple, _semantic: Any = None) -> gl.tensor:
    """An LLVM intrinsic whose result is like its first operand. Unlike inline assembly, it gets hazard spacing."""
    tensors = [_semantic.to_tensor(operand) for operand in operands]
    signature = {tuple(tensor.dtype for tensor in tensors): (name.value, tensors[0].dtype)}
    return extern_elementwise("", "", tensors, signature, is_pure=True, _semantic=_semantic)


@gluon.jit
def ldexp(values: gl.tensor, exponents: gl.tensor) -> gl.tensor:
    return intrinsic("llvm.ldexp.f32.i32", (values, exponents))


@gluon.jit
def pick_bytes(high: gl.tensor, low: gl.tensor, selectors: gl.tensor) -> gl.tensor:
    """Each byte of `selectors` picks one of the eight bytes of `high:low`."""
    return intrinsic("llvm.amdgcn.perm", (high, low, selectors))


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """An int32 that every lane holds, moved to a scalar register, so that what depends on it is scalar too."""
    return intrinsic("llvm.amdgcn.readfirstlane.i32", (value.to(gl.int32),))


@gluon.jit
def not_before(value: gl.tensor) -> gl.tensor:
    """A scalar int32, such that nothing that depends on it is computed earlier than here.

    Triton 3.8 may hold it in a vector register, which this cannot take, so there it is left as it is.
    """
    if TRITON_3_9:
        value = gl.inline_asm_elementwise("", "=s,0", [value], gl.int32, is_pure=False, pack=1)
    return value


@gluon.jit
def reinterpret(
    memory: gl.shared_memory_descriptor, TYPE: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.shared_memory_descriptor:
    return memory.reinterpret(TYPE, SHAPE, LAYOUT) if TRITON_3_9 else memory._reinterpret(TYPE, SHAPE, LAYOUT)


@gluon.jit
def sched_barrier() -> None:
    """No instruction is moved across it. Triton 3.8 has none, and its code is slower but as right."""
    if TRITON_3_9:
        gl.amd.hint.sched_barrier()


@gluon.jit
def compute_here(values: gl.tensor) -> None:
    """An empty use, which stops the compiler from sinking the arithmetic that makes `values` into a later block."""
    if TRITON_3_9:
        gl.inline_asm("", ("v",), (values,))
    else:
        gl.inline_asm_elementwise("", "=s,v", [values], gl.int32, is_pure=False, pack=1)
