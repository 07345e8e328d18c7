"""What a prefill warpgroup waits for: its 64 rows of a stage, as an address or as words, and its turn at wgmma."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .fragments import STRIP
from .left_operand import pick_up, registers
from .ring import address_of, await_full

_TURNS = gl.constexpr(14)  # the last two named barriers; Triton takes its own from 0 up


@gluon.jit
def take(ring: gl.tuple, at: gl.tuple, GROUP: gl.constexpr, TILE: gl.constexpr, MODE: gl.constexpr) -> gl.tuple:
    if MODE.left_is_direct:
        held: gl.tuple = (address_of(ring, at[0], TILE.columns + GROUP * STRIP),)
    else:
        held = pick_up(ring[1], ring[2], at[0], GROUP, MODE)
    return held


@gluon.jit
def fetch(
    ring: gl.tuple, at: gl.tuple, wanted: gl.tensor, GROUP: gl.constexpr, TILE: gl.constexpr, MODE: gl.constexpr
) -> gl.tuple:
    """Wait for a stage and pick up this warpgroup's rows of it. If not `wanted`, the result is junk."""
    await_full(ring, at, wanted)
    return take(ring, at, GROUP, TILE, MODE)


@gluon.jit
def left_of(
    ring: gl.tuple, held: gl.tuple, scales: gl.tuple, BLOCK: gl.constexpr, GROUP: gl.constexpr, MODE: gl.constexpr
) -> gl.tuple:
    return held if MODE.left_is_direct else registers(ring[1], held, GROUP, BLOCK, scales, MODE)


@gluon.jit
def await_turn(GROUP: gl.constexpr) -> None:
    """Left alone, the two warpgroups can fall into step, and then both add up while the matrix units idle."""
    gl.inline_asm_elementwise("bar.sync $1, 256; // $0", "=r,n", [_TURNS + GROUP], gl.int32, False, 1)


@gluon.jit
def pass_turn(GROUP: gl.constexpr) -> None:
    """The second warpgroup starts by passing."""
    gl.inline_asm_elementwise("bar.arrive $1, 256; // $0", "=r,n", [_TURNS + 1 - GROUP], gl.int32, False, 1)
