"""A warp's lanes. Gluon takes these values for scalars, but each lane has its own."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

LANES = gl.constexpr(32)


@gluon.jit
def lane() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, True, 1)


@gluon.jit
def thread() -> gl.tensor:
    """Its number among the warps of its role, which start at a multiple of their count."""
    return gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, True, 1) & (LANES * gl.num_warps() - 1)


@gluon.jit
def from_lane(value: gl.tensor, source: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [value, source], gl.int32, False, 1
    )


@gluon.jit
def from_below(value: gl.tensor, DISTANCE: gl.constexpr, otherwise: gl.tensor) -> gl.tensor:
    """That of the lane DISTANCE before this one, where there is one."""
    arguments = [value, DISTANCE]
    shuffled = gl.inline_asm_elementwise("shfl.sync.up.b32 $0, $1, $2, 0, -1;", "=r,r,r", arguments, gl.int32, False, 1)
    return gl.where(lane() >= DISTANCE, shuffled, otherwise)


@gluon.jit
def count_lanes(condition: gl.tensor) -> gl.tensor:
    PROGRAM: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; popc.b32 $0, $0; }"
    return gl.inline_asm_elementwise(PROGRAM, "=r,r", [condition.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def prefetch(address: gl.tensor) -> None:
    """Each lane's cache line, into the L1."""
    gl.inline_asm_elementwise("prefetch.global.L1 [$1]; // $0", "=r,l", [address], gl.int32, False, 1)
