"""The prefill kernel's pipeline: stages in shared memory, which a producer fills and two consumers empty.

What wgmma reads lies in atoms of 8 rows by 128 swizzled bytes. The last atom holds the barriers: for each stage, one
that says it is full and one that says it is empty. It also holds a ring of messages from the producer. Before it
lie any spare bytes that the kernel has asked for.

Two blocks of a cluster that multicast fill each other's stages, so a stage is empty once both have released it.

Gluon tells no addresses, but it lays out buffers from the largest down. `initialize` traps if that is not so.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .compat import barrier, reinterpret

ATOM_ROWS = gl.constexpr(8)
_ATOM_BYTES = gl.constexpr(1024)
_EMPTY = gl.constexpr(128)  # bytes from a stage's full barrier to its empty one
_MESSAGES = gl.constexpr(512)  # bytes from the first barrier to the ring
_RING = gl.constexpr(32)  # more messages than there are stages, so that the producer never laps a consumer
_MARKER = gl.constexpr(0x5A)  # written through Gluon and read back by address

# The producer's arrivals and its bytes fill a stage, and the consumer warps empty it.
_CHECK_AND_INITIALIZE = gl.constexpr("""{
    .reg .b32 found, thread, at; .reg .pred astray, owns;
    ld.shared.u8 found, [$1 + 512];
    setp.ne.b32 astray, found, $2;
    @astray trap;
    mov.u32 thread, %tid.x;
    setp.lt.u32 owns, thread, $3;
    mad.lo.u32 at, thread, 8, $1;
    @owns mbarrier.init.shared::cta.b64 [at], $5;
    add.u32 at, at, $4;
    @owns mbarrier.init.shared::cta.b64 [at], $6;
    fence.mbarrier_init.release.cluster;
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
_ARRIVE_IN_BOTH = gl.constexpr("""{
    .reg .b32 rank, at; .reg .pred leads;
    mov.u32 rank, %laneid;
    setp.lt.u32 leads, rank, 2;
    mapa.shared::cluster.u32 at, $1, rank;
    @leads mbarrier.arrive.shared::cluster.b64 _, [at];
} // $0""")
_WAIT = gl.constexpr("""{
    .reg .pred done;
    setp.eq.b32 done, $3, 0;
    @done bra.uni past;
    again: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;
    @!done bra.uni again;
    past:
} // $0""")


class Pipeline(NamedTuple):
    """A stage has `stage_atoms` atoms. `offset` counts the bytes of shared memory before the first.

    `others` has an entry for each other block that shares the stages, since a tuple's length is a constant.
    """

    atoms: gl.shared_memory_descriptor
    stages: gl.tensor
    stage_atoms: gl.tensor
    offset: gl.tensor
    others: gl.tuple


class PipelineState(NamedTuple):
    """A stage, and the parity of its barrier's phase. The producer starts at phase 1, and consumers at 0."""

    stage: gl.tensor
    phase: gl.tensor


@gluon.jit
def _base(pipeline: Pipeline) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1) + pipeline.offset


@gluon.jit
def full_barrier(pipeline: Pipeline, stage: gl.tensor) -> gl.tensor:
    return _base(pipeline) + (pipeline.atoms.shape[0] - 1) * _ATOM_BYTES + 8 * stage


@gluon.constexpr_function
def _bytes_before(size: int, first: int, second: int) -> int:
    return sum(other for other in (first, second) if other > size)


@gluon.jit
def allocate(
    STAGES: gl.constexpr, ROWS: gl.constexpr, SPARE: gl.constexpr, like: tma.tensor_descriptor,
    A_DATA: gl.constexpr, A_SCALES: gl.constexpr, BLOCKS: gl.constexpr,
) -> Pipeline:  # fmt: skip
    """Each stage has ROWS rows of 128 bytes, swizzled as that descriptor's are. SPARE bytes follow the stages.

    Only two other buffers may be larger than the atoms. They have A_DATA and A_SCALES bytes a stage.
    """
    ATOMS: gl.constexpr = STAGES * ROWS // ATOM_ROWS + (SPARE + _ATOM_BYTES - 1) // _ATOM_BYTES + 1
    atoms = gl.allocate_shared_memory(gl.uint8, [ATOMS, ATOM_ROWS, 128], like.layout)
    OFFSET: gl.constexpr = _bytes_before(ATOMS * _ATOM_BYTES, STAGES * A_DATA, STAGES * A_SCALES)
    return Pipeline(atoms, STAGES, ROWS // ATOM_ROWS, OFFSET, (gl.to_tensor(0),) * (BLOCKS - 1))


@gluon.jit
def initialize(pipeline: Pipeline, ARRIVALS: gl.constexpr) -> None:
    """A stage is full after ARRIVALS arrivals: one for each producer warp, and one for each thread that copies."""
    marker = gl.full([ATOM_ROWS, 128], _MARKER, gl.uint8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    pipeline.atoms.index(pipeline.atoms.shape[0] - 1).store(marker)
    barrier()
    arguments = [full_barrier(pipeline, 0), _MARKER, pipeline.stages, _EMPTY, ARRIVALS, 8 + 8 * len(pipeline.others)]
    gl.inline_asm_elementwise(_CHECK_AND_INITIALIZE, "=r,r,r,r,r,r,r,~{memory}", arguments, gl.int32, False, 1)
    hopper.fence_async_shared()


@gluon.jit
def atom_of(pipeline: Pipeline, stage: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    return stage * pipeline.stage_atoms + ROW // ATOM_ROWS


@gluon.jit
def address_of(pipeline: Pipeline, stage: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    """In units of 16 bytes, as wgmma's descriptors count."""
    return ((_base(pipeline) >> 4) & 0x3FFF) + atom_of(pipeline, stage, ROW) * (_ATOM_BYTES // 16)


@gluon.jit
def advance(pipeline: Pipeline, state: PipelineState, COUNT: gl.constexpr) -> PipelineState:
    """COUNT stages on, which must be no more than there are."""
    if COUNT > 0:
        wraps = state.stage >= pipeline.stages - COUNT
        stage = gl.where(wraps, state.stage + (COUNT - pipeline.stages), state.stage + COUNT)
        state = PipelineState(stage, state.phase ^ wraps.to(gl.int32))
    return state


@gluon.jit
def _wait(address: gl.tensor, phase: gl.tensor, wanted: gl.tensor) -> None:
    arguments = [address, phase, gl.to_tensor(wanted).to(gl.int32)]
    gl.inline_asm_elementwise(_WAIT, "=r,r,r,r,~{memory}", arguments, gl.int32, False, 1)


@gluon.jit
def producer_acquire(pipeline: Pipeline, state: PipelineState) -> None:
    """Wait for a stage to be empty."""
    _wait(full_barrier(pipeline, state.stage) + _EMPTY, state.phase, True)


@gluon.jit
def producer_commit(pipeline: Pipeline, state: PipelineState, size: gl.tensor) -> gl.shared_memory_descriptor:
    """Arrive, and expect `size` bytes between the producer's warps. The result is the barrier for their TMA loads."""
    arguments = [full_barrier(pipeline, state.stage), size // gl.num_warps()]
    gl.inline_asm_elementwise(_EXPECT, "=r,r,r,~{memory}", arguments, gl.int32, False, 1)
    WORDS: gl.constexpr = pipeline.atoms.shape[0] * _ATOM_BYTES // 8
    barriers = reinterpret(pipeline.atoms, gl.int64, [WORDS, 1], mbarrier.MBarrierLayout())
    return barriers.index(WORDS - _ATOM_BYTES // 8 + state.stage)


@gluon.jit
def producer_tail(pipeline: Pipeline, state: PipelineState) -> None:
    """Wait for every stage to be empty. A block must outlast another's arrivals on its barriers."""
    for _ in range(pipeline.stages):
        producer_acquire(pipeline, state)
        state = advance(pipeline, state, 1)


@gluon.jit
def shared_address(pipeline: Pipeline, stage: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    return _base(pipeline) + atom_of(pipeline, stage, ROW) * _ATOM_BYTES


@gluon.jit
def spare_address(pipeline: Pipeline) -> gl.tensor:
    return shared_address(pipeline, pipeline.stages, 0)


@gluon.jit
def arrive_after_copies(pipeline: Pipeline, state: PipelineState) -> None:
    """Each thread arrives on the stage's full barrier once its own cp.async copies have landed."""
    PROGRAM: gl.constexpr = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1]; // $0"
    gl.inline_asm_elementwise(PROGRAM, "=r,r,~{memory}", [full_barrier(pipeline, state.stage)], gl.int32, False, 1)


@gluon.jit
def _message(pipeline: Pipeline, number: gl.tensor) -> gl.tensor:
    return full_barrier(pipeline, 0) + _MESSAGES + 16 * (number & (_RING - 1))


@gluon.jit
def send(pipeline: Pipeline, number: gl.tensor, words: gl.tuple) -> None:
    """Four words, which a consumer may read once the next stage that the producer acquires is full."""
    PROGRAM: gl.constexpr = "st.shared.v4.b32 [$5], {$1, $2, $3, $4}; // $0"
    gl.inline_asm_elementwise(
        PROGRAM, "=r,r,r,r,r,r,~{memory}", words + (_message(pipeline, number),), gl.int32, False, 1
    )


@gluon.jit
def receive(pipeline: Pipeline, number: gl.tensor) -> gl.tuple:
    PROGRAM: gl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(
        PROGRAM, "=r,=r,=r,=r,r,~{memory}", [_message(pipeline, number)], [gl.int32] * 4, False, 1
    )


@gluon.jit
def consumer_wait(pipeline: Pipeline, state: PipelineState, wanted: gl.tensor) -> None:
    """Wait for a stage to be full, if it is `wanted`."""
    _wait(full_barrier(pipeline, state.stage), state.phase, wanted)


@gluon.jit
def consumer_release(pipeline: Pipeline, state: PipelineState, AHEAD: gl.constexpr) -> None:
    """The stage AHEAD after `state`. Each warp arrives by itself, where Gluon would first join the four."""
    empty = full_barrier(pipeline, advance(pipeline, state, AHEAD).stage) + _EMPTY
    PROGRAM: gl.constexpr = _ARRIVE_IN_BOTH if len(pipeline.others) > 0 else _ARRIVE
    gl.inline_asm_elementwise(PROGRAM, "=r,r,~{memory}", [empty], gl.int32, False, 1)
