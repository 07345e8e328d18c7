"""Programmatic dependent launch: a kernel starts while the one before it in the stream still runs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_PREFETCH = gl.constexpr("""{
    .reg .pred first, issues;
    mov.u32 $0, %tid.x;
    setp.eq.u32 first, $0, 0;
    setp.gt.and.s32 issues, $2, 0, first;
    @issues cp.async.bulk.prefetch.L2.global [$1], $2;
}""")


@gluon.jit
def await_predecessor() -> None:
    """Nothing in global memory may be read or written before this."""
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def release_successor() -> None:
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def prefetch_to_l2(start: gl.tensor, size: gl.tensor) -> None:
    """Unlike a load, this is safe while the predecessor may still be writing: the L2 is coherent."""
    gl.inline_asm_elementwise(_PREFETCH, "=&r,l,r", [start.to(gl.int64), size], gl.int32, False, 1)
