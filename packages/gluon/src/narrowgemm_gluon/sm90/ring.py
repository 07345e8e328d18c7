"""The prefill pipeline's ring of stages in shared memory, each one step of K.

`ring` is (atoms, lefts, offsets, stages), and `at` is a (stage, phase) in it. What wgmma reads lies in `atoms`, of
8 lines by 128 bytes each. A stage there has the right operand's lines, and then an 8-bit left operand's. The last
atom has the barriers: one for each stage that is full, and one for each that is empty.

Gluon tells no addresses, but it puts a kernel's largest buffer first. `allocate` traps if that is not so.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .compat import barrier, reinterpret
from .fragments import STRIP
from .loads import allocate_left

_ATOM = gl.constexpr(1024)
_EMPTY = gl.constexpr(128)  # bytes from a stage's full barrier to its empty one
_MARKER = gl.constexpr(0x5A)

# The producer's one arrival and its bytes fill a stage, and the eight consumer warps empty it.
_CHECK_AND_START = gl.constexpr("""{
    .reg .b32 found, thread, at; .reg .pred astray, owns;
    ld.shared.u8 found, [$1 + 512];
    setp.ne.b32 astray, found, $2;
    @astray trap;
    mov.u32 thread, %tid.x;
    setp.lt.u32 owns, thread, $3;
    mad.lo.u32 at, thread, 8, $1;
    @owns mbarrier.init.shared::cta.b64 [at], 1;
    add.u32 at, at, $4;
    @owns mbarrier.init.shared::cta.b64 [at], 8;
} // $0""")
_EXPECT = gl.constexpr("""{
    .reg .pred leads;
    elect.sync _|leads, -1;
    @leads mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;
} // $0""")
_ARRIVE = gl.constexpr("""{
    .reg .pred leads;
    elect.sync _|leads, -1;
    @leads mbarrier.arrive.shared::cta.b64 _, [$1];
} // $0""")
_WAIT = gl.constexpr("""{
    .reg .pred done;
    setp.eq.b32 done, $3, 0;
    @done bra.uni past;
    again: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;
    @!done bra.uni again;
    past:
} // $0""")


@gluon.jit
def _base() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1)


@gluon.jit
def _full(ring: gl.tuple, stage: gl.tensor) -> gl.tensor:
    return _base() + (ring[0].shape[0] - 1) * _ATOM + 8 * stage


@gluon.jit
def allocate(left: gl.tuple, right: gl.tuple, TILE: gl.constexpr, MODE: gl.constexpr) -> gl.tuple:
    STAGES: gl.constexpr = TILE.stages
    LINES: gl.constexpr = TILE.columns * MODE.right_bytes + 2 * STRIP * MODE.left_is_direct
    atoms = gl.allocate_shared_memory(gl.uint8, [STAGES * LINES // 8 + 1, 8, 128], right[0].layout)
    ring = (atoms,) + ((atoms, atoms) if MODE.left_is_direct else allocate_left(left, STAGES, MODE)) + (STAGES,)
    marker = gl.full([8, 128], _MARKER, gl.uint8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    atoms.index(atoms.shape[0] - 1).store(marker)
    barrier()
    arguments = [_full(ring, 0), _MARKER, STAGES, _EMPTY]
    gl.inline_asm_elementwise(_CHECK_AND_START, "=r,r,r,r,r,~{memory}", arguments, gl.int32, False, 1)
    hopper.fence_async_shared()
    return ring


@gluon.jit
def atom_of(ring: gl.tuple, stage: gl.tensor, LINE: gl.constexpr) -> gl.tensor:
    return stage * ((ring[0].shape[0] - 1) // ring[3]) + LINE // 8


@gluon.jit
def address_of(ring: gl.tuple, stage: gl.tensor, LINE: gl.constexpr) -> gl.tensor:
    """In units of 16 bytes, as wgmma's descriptors count."""
    return ((_base() >> 4) & 0x3FFF) + atom_of(ring, stage, LINE) * (_ATOM // 16)


@gluon.jit
def advance(at: gl.tuple, STEPS: gl.constexpr, ring: gl.tuple) -> gl.tuple:
    if STEPS > 0:
        wraps = at[0] >= ring[3] - STEPS
        at = gl.where(wraps, at[0] + (STEPS - ring[3]), at[0] + STEPS), at[1] ^ wraps.to(gl.int32)
    return at


@gluon.jit
def _wait(address: gl.tensor, phase: gl.tensor, wanted: gl.tensor) -> None:
    arguments = [address, phase, gl.to_tensor(wanted).to(gl.int32)]
    gl.inline_asm_elementwise(_WAIT, "=r,r,r,r,~{memory}", arguments, gl.int32, False, 1)


@gluon.jit
def claim(ring: gl.tuple, at: gl.tuple, size: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait for a stage to be empty. The result is the barrier for the loads that fill it, with `size` bytes."""
    _wait(_full(ring, at[0]) + _EMPTY, at[1], True)
    gl.inline_asm_elementwise(_EXPECT, "=r,r,r,~{memory}", [_full(ring, at[0]), size], gl.int32, False, 1)
    WORDS: gl.constexpr = ring[0].shape[0] * _ATOM // 8
    return reinterpret(ring[0], gl.int64, [WORDS, 1], mbarrier.MBarrierLayout()).index(WORDS - _ATOM // 8 + at[0])


@gluon.jit
def await_full(ring: gl.tuple, at: gl.tuple, wanted: gl.tensor) -> None:
    _wait(_full(ring, at[0]), at[1], wanted)


@gluon.jit
def release(ring: gl.tuple, at: gl.tuple, STEPS: gl.constexpr) -> None:
    """The stage STEPS after `at`. Each warp arrives by itself, where Gluon would first join the four."""
    empty = _full(ring, advance(at, STEPS, ring)[0]) + _EMPTY
    gl.inline_asm_elementwise(_ARRIVE, "=r,r,~{memory}", [empty], gl.int32, False, 1)
