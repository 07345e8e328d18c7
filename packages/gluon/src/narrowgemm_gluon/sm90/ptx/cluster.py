"""Clusters of blocks, and a split-K reduction through the shared memory of those that share a tile.

Each block stores its partial at the start of its own shared memory. Then it owns some of the tile's chunks, and adds
those from every block in a fixed order. Gluon compiles for a lone block, so all that concerns the cluster is PTX.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .division import quotient
from .fragments import CHUNK, WARPGROUP_ROWS

_CHUNK_BYTES = gl.constexpr(4 * WARPGROUP_ROWS.value * CHUNK.value)

_PLACE = gl.constexpr("mov.u32 $0, %clusterid.x; mov.u32 $1, %cluster_ctarank; mov.u32 $2, %cluster_nctarank;")
_SLOT = gl.constexpr("""{
    .reg .b32 start, thread;
    mov.u32 start, global_smem; mov.u32 thread, %tid.x;
    mad.lo.u32 $0, thread, 16, start;
}""")
_STORE = gl.constexpr("st.shared.v4.b32 [$8], {$4, $5, $6, $7}; // $0 $1 $2 $3")
# A generic address, because with a shared one ptxas reads a special register for every load.
_MAP = gl.constexpr("{ .reg .b64 own; cvt.u64.u32 own, $1; cvta.shared.u64 own, own; mapa.u64 $0, own, $2; }")
_LOAD = gl.constexpr("""{
    .reg .pred wanted;
    setp.ne.b32 wanted, $8, 0;
    mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;
    @wanted ld.v4.b32 {$0, $1, $2, $3}, [$4];
}""")
# An arrival's own release would fence all of the GPU's memory, and only shared memory is exchanged.
_SYNC = gl.constexpr("""
    fence.release.sync_restrict::shared::cta.cluster;
    barrier.cluster.arrive.relaxed.aligned;
    barrier.cluster.wait.aligned; // $0""")


class Place(NamedTuple):
    """A block is number `rank` of the `size` blocks in cluster number `cluster`."""

    cluster: gl.tensor
    rank: gl.tensor
    size: gl.tensor


class Columns(NamedTuple):
    """A range of a tile's columns."""

    begin: gl.tensor
    end: gl.tensor


@gluon.jit
def _run(PROGRAM: gl.constexpr) -> None:
    gl.inline_asm_elementwise(PROGRAM, "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def place() -> Place:
    cluster, rank, size = gl.inline_asm_elementwise(_PLACE, "=r,=r,=r", [], [gl.int32] * 3, True, 1)
    return Place(cluster, rank, size)


@gluon.jit
def count() -> gl.tensor:
    """Of the grid's clusters. A block that is launched alone is one."""
    return gl.inline_asm_elementwise("mov.u32 $0, %nclusterid.x;", "=r", [], gl.int32, True, 1)


@gluon.jit
def meet() -> None:
    """Wait for every warp of the cluster. Barriers that were initialized before are then ready for all."""
    _run("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned; // $0")


@gluon.jit
def owned_columns(rank: gl.tensor, by_size: gl.tensor, COLUMNS: gl.constexpr) -> Columns:
    CHUNKS: gl.constexpr = COLUMNS // CHUNK
    return Columns(quotient(CHUNKS * rank, by_size) * CHUNK, quotient(CHUNKS * (rank + 1), by_size) * CHUNK)


@gluon.jit
def _load(address: gl.tensor, wanted: gl.tensor, like: gl.tensor) -> gl.tensor:
    arguments = [address + gl.full(like.shape, 0, gl.int64, like.type.layout), wanted.to(gl.int32)]
    return gl.inline_asm_elementwise(_LOAD, "=r,=r,=r,=r,l,l,l,l,r,r,r,r,~{memory}", arguments, like.dtype, False, 4)


@gluon.jit
def reduce(chunks: gl.tuple, blocks: gl.tensor, owned: Columns) -> gl.tuple:
    """Half as many chunks, which start with the `owned` columns summed over the cluster. `leave` must follow."""
    HALF: gl.constexpr = (len(chunks) + 1) // 2
    TOGETHER: gl.constexpr = max(2, 8 // HALF)  # blocks whose loads are in flight at once
    slot = gl.inline_asm_elementwise(_SLOT, "=r", [], gl.int32, True, 1)
    for i in gl.static_range(len(chunks)):
        arguments = [chunks[i], slot + i * _CHUNK_BYTES]
        gl.inline_asm_elementwise(_STORE, "=r,=r,=r,=r,r,r,r,r,r,r,r,r,~{memory}", arguments, gl.int32, False, 4)
    _run(_SYNC)
    total = (gl.zeros_like(chunks[0]),) * HALF
    slot += owned.begin * (_CHUNK_BYTES // CHUNK)
    for first in range(0, blocks, TOGETHER):
        loaded: gl.tuple = ()
        for j in gl.static_range(TOGETHER):
            address = gl.inline_asm_elementwise(_MAP, "=l,r,r", [slot, first + j], gl.int64, True, 1)
            for i in gl.static_range(HALF):
                wanted = (first + j < blocks) & (owned.begin + i * CHUNK < owned.end)
                loaded += (_load(address + i * _CHUNK_BYTES, wanted, chunks[0]),)
        for j in gl.static_range(TOGETHER):
            added: gl.tuple = ()
            for i in gl.static_range(HALF):
                added += (total[i] + loaded[j * HALF + i],)
            total = added
    # The additions have waited for every read, so this arrival needs no fence.
    _run("barrier.cluster.arrive.relaxed.aligned; // $0")
    return total


@gluon.jit
def leave() -> None:
    """A block's shared memory must outlast the others' reads of it."""
    _run("barrier.cluster.wait.aligned; // $0")
