"""Adding up the parts of K through shared memory, where a tile's blocks are launched as one cluster.

Each block lays its part at the start of its own shared memory. Then it owns some of the tile's chunks, and adds those
from every block in a fixed order. Gluon compiles for a lone block, so all that concerns the cluster is PTX.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .fragments import CHUNK, STRIP

_CHUNK_BYTES = gl.constexpr(4 * STRIP.value * CHUNK.value)

_PLACE = gl.constexpr("mov.u32 $0, %clusterid.x; mov.u32 $1, %cluster_ctarank; mov.u32 $2, %cluster_nctarank;")
_SLOT = gl.constexpr("""{
    .reg .b32 start, thread;
    mov.u32 start, global_smem; mov.u32 thread, %tid.x;
    mad.lo.u32 $0, thread, 16, start;
}""")
_LAY = gl.constexpr("st.shared.v4.b32 [$8], {$4, $5, $6, $7}; // $0 $1 $2 $3")
# A generic address, because with a shared one ptxas reads a special register for every load.
_MAP = gl.constexpr("{ .reg .b64 own; cvt.u64.u32 own, $1; cvta.shared.u64 own, own; mapa.u64 $0, own, $2; }")
_TAKE = gl.constexpr("""{
    .reg .pred wanted;
    setp.ne.b32 wanted, $8, 0;
    mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;
    @wanted ld.v4.b32 {$0, $1, $2, $3}, [$4];
}""")
# An arrival's own release would fence all of the card's memory, and only shared memory is exchanged.
_MEET = gl.constexpr("""
    fence.release.sync_restrict::shared::cta.cluster;
    barrier.cluster.arrive.relaxed.aligned;
    barrier.cluster.wait.aligned; // $0""")


@gluon.jit
def _run(PROGRAM: gl.constexpr) -> None:
    gl.inline_asm_elementwise(PROGRAM, "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def place() -> gl.tuple:
    """The cluster's number, this block's within it, and how many blocks it has."""
    return gl.inline_asm_elementwise(_PLACE, "=r,=r,=r", [], [gl.int32] * 3, True, 1)


@gluon.jit
def owned_columns(part: gl.tensor, parts: gl.tensor, COLUMNS: gl.constexpr) -> gl.tuple:
    CHUNKS: gl.constexpr = COLUMNS // CHUNK
    return CHUNKS * part // parts * CHUNK, CHUNKS * (part + 1) // parts * CHUNK


@gluon.jit
def _take(at: gl.tensor, wanted: gl.tensor, like: gl.tensor) -> gl.tensor:
    arguments = [at + gl.full(like.shape, 0, gl.int64, like.type.layout), wanted.to(gl.int32)]
    return gl.inline_asm_elementwise(_TAKE, "=r,=r,=r,=r,l,l,l,l,r,r,r,r,~{memory}", arguments, like.dtype, False, 4)


@gluon.jit
def add_parts(chunks: gl.tuple, parts: gl.tensor, owned: gl.tuple) -> gl.tuple:
    """Half as many chunks, which start with the whole sums of the `owned` columns. `leave` must follow."""
    HALF: gl.constexpr = (len(chunks) + 1) // 2
    TOGETHER: gl.constexpr = max(2, 8 // HALF)
    slot = gl.inline_asm_elementwise(_SLOT, "=r", [], gl.int32, True, 1)
    for i in gl.static_range(len(chunks)):
        arguments = [chunks[i], slot + i * _CHUNK_BYTES]
        gl.inline_asm_elementwise(_LAY, "=r,=r,=r,=r,r,r,r,r,r,r,r,r,~{memory}", arguments, gl.int32, False, 4)
    _run(_MEET)
    total = (gl.zeros_like(chunks[0]),) * HALF
    slot += owned[0] * (_CHUNK_BYTES // CHUNK)
    for first in range(0, parts, TOGETHER):
        taken: gl.tuple = ()
        for j in gl.static_range(TOGETHER):
            at = gl.inline_asm_elementwise(_MAP, "=l,r,r", [slot, first + j], gl.int64, True, 1)
            for i in gl.static_range(HALF):
                wanted = (first + j < parts) & (owned[0] + i * CHUNK < owned[1])
                taken += (_take(at + i * _CHUNK_BYTES, wanted, chunks[0]),)
        for j in gl.static_range(TOGETHER):
            added: gl.tuple = ()
            for i in gl.static_range(HALF):
                added += (total[i] + taken[j * HALF + i],)
            total = added
    # The additions have waited for every read, so this arrival needs no fence.
    _run("barrier.cluster.arrive.relaxed.aligned; // $0")
    return total


@gluon.jit
def leave() -> None:
    """A block's shared memory must outlast the others' reads of it."""
    _run("barrier.cluster.wait.aligned; // $0")
