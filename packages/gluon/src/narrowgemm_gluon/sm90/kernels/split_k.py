"""A split-K reduction through a workspace in global memory.

Each block saves its partial and arrives at the tile's semaphore, and the last to arrive adds the partials in a fixed
order. So no block depends on another being resident, and the bits do not depend on timing.

The semaphores lie in the call's own uninitialized scratch, because zeroing them would cost a launch. One is live only
while its upper 56 bits hold a tag. Whoever finds no tag swaps it in, and the last to arrive clears it. Leftover bytes
could pass for a live semaphore only by matching all 56 bits.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..ptx import cluster
from ..ptx.compat import barrier
from ..ptx.fragments import CHUNK, WARPGROUP_ROWS
from .scheduler import PREFILL_ROWS

_TAG = gl.constexpr(0x7FF5_C3A9_6E1D_B700)
_POLLS = gl.constexpr(16)  # about ten microseconds


class Workspace(NamedTuple):
    partials: gl.tensor
    semaphores: gl.tensor


@gluon.jit
def workspace_in(scratch: gl.tensor, elements: gl.tensor) -> Workspace:
    """Room for `elements` four-byte elements of partials, and the semaphores that follow them."""
    partials = scratch.to(gl.pointer_type(gl.float32))
    return Workspace(partials, (partials + elements).to(gl.pointer_type(gl.int64)))


@gluon.jit
def _register_order(count: gl.constexpr) -> gl.tensor:
    return gl.arange(0, count, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))


@gluon.jit
def _save(to: gl.tensor, partial: gl.tensor) -> None:
    """Partials travel in register order, 16 bytes to a thread."""
    ROWS: gl.constexpr = partial.shape[0]
    COLUMNS: gl.constexpr = partial.shape[1]
    index = _register_order(ROWS * COLUMNS)
    flat = partial.reshape([ROWS // 16, 2, 8, COLUMNS // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([ROWS * COLUMNS])
    gl.store(
        to.to(gl.pointer_type(partial.dtype)) + index, gl.convert_layout(flat, index.type.layout, assert_trivial=True)
    )


@gluon.jit
def _restore(source: gl.tensor, like: gl.tensor, exists: gl.tensor = None) -> gl.tensor:
    ROWS: gl.constexpr = like.shape[0]
    COLUMNS: gl.constexpr = like.shape[1]
    addresses = source.to(gl.pointer_type(like.dtype)) + _register_order(ROWS * COLUMNS)
    if exists is None:
        flat = gl.load(addresses, cache_modifier=".cg")
    else:
        flat = gl.load(addresses, exists, 0, cache_modifier=".cg")
    partial = flat.reshape([COLUMNS // 8, ROWS // 16, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape([ROWS, COLUMNS])
    return gl.convert_layout(partial, like.type.layout, assert_trivial=True)


@gluon.jit
def peek(semaphore: gl.tensor) -> gl.tensor:
    """The semaphore's bits, which making it live needs. Read them early, so that the load costs no wait."""
    return gl.load(semaphore, volatile=True)


@gluon.jit
def _make_live(semaphore: gl.tensor, seen: gl.tensor) -> None:
    """The swap fails only if another block has done the same, and then the semaphore is never 0."""
    untagged = gl.where((seen & ~255) == _TAG, 0, seen)
    gl.atomic_cas(semaphore, untagged, gl.to_tensor(_TAG), sem="relaxed")


@gluon.jit
def _arrives_last(semaphore: gl.tensor, blocks: gl.tensor) -> gl.tensor:
    """Count this block in, once it has made the semaphore live and saved its partial."""
    barrier()
    return gl.atomic_add(semaphore, 1, sem="acq_rel") == blocks.to(gl.int64) + (_TAG - 1)


@gluon.jit
def _others_arrive_soon(semaphore: gl.tensor, blocks: gl.tensor) -> gl.tensor:
    """Whether all other partials are saved within a bounded wait, which spares this block saving its own."""
    polls, arrived = gl.to_tensor(0), gl.to_tensor(False)
    while (polls < _POLLS) & ~arrived:
        arrived = gl.atomic_add(semaphore, 0, sem="acquire") == blocks.to(gl.int64) + (_TAG - 1)
        polls += 1
    return arrived


@gluon.jit
def _add_partials(partials: gl.tensor, count: gl.tensor, like: gl.tensor) -> gl.tensor:
    """As many loads are in flight together as 128 registers hold."""
    TOGETHER: gl.constexpr = min(8, 256 // like.shape[1])
    total = gl.zeros_like(like)
    for first in range(0, count, TOGETHER):
        loaded: gl.tuple = ()
        for i in gl.static_range(TOGETHER):
            loaded += (_restore(partials + (first + i) * WARPGROUP_ROWS * like.shape[1], like, first + i < count),)
        for i in gl.static_range(TOGETHER):
            total += loaded[i]
    return total


@gluon.jit
def reduce_decode(
    accumulator: gl.tensor, partials: gl.tensor, semaphore: gl.tensor, seen: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Whether this block is the last of its tile to end, and if so the sum over the grid's second axis."""
    SIZE: gl.constexpr = WARPGROUP_ROWS * accumulator.shape[1]
    _make_live(semaphore, seen)
    _save(partials + gl.program_id(1) * SIZE, accumulator)
    last = _arrives_last(semaphore, gl.num_programs(1))
    if last:
        accumulator = _add_partials(partials, gl.num_programs(1), accumulator)
        gl.store(semaphore, 0)
    return last, accumulator


@gluon.jit
def _add_saved(source: gl.tensor, chunks: gl.tuple) -> gl.tuple:
    added: gl.tuple = ()
    for i in gl.static_range(len(chunks)):
        added += (chunks[i] + _restore(source + i * WARPGROUP_ROWS * CHUNK, chunks[i]),)
    return added


@gluon.jit
def reduce_prefill(
    accumulator: gl.tuple, workspace: Workspace, first: gl.tensor, last: gl.tensor, WARPGROUP: gl.constexpr
) -> tuple[gl.tensor, gl.tuple]:
    """Whether this block finishes the tile that blocks `first` to `last` share, and if so their sum, last one first.

    A block has at most one tile's final partial and one earlier partial, so it needs two slots.
    """
    COLUMNS: gl.constexpr = len(accumulator) * CHUNK
    SLOT: gl.constexpr = PREFILL_ROWS * COLUMNS
    block, rank, _ = cluster.place()
    before = 2 * rank * cluster.count()  # the slots and semaphores of other ranks
    partials = workspace.partials + before * SLOT + WARPGROUP * WARPGROUP_ROWS * COLUMNS
    semaphore = workspace.semaphores + before + 2 * last + WARPGROUP
    finishes, source = gl.to_tensor(False), last - 1
    if block == last:
        finishes = _others_arrive_soon(semaphore, last - first + 1)
    if not finishes:
        seen = peek(semaphore)
        slot = partials + (2 * block + (block == last)) * SLOT
        for i in gl.static_range(len(accumulator)):
            _save(slot + i * WARPGROUP_ROWS * CHUNK, accumulator[i])
        _make_live(semaphore, seen)
        finishes, source = _arrives_last(semaphore, last - first + 1), last
        accumulator = [gl.zeros_like(chunk) for chunk in accumulator]
    if finishes:
        for other in range(source, first - 1, -1):
            accumulator = _add_saved(partials + (2 * other + (other == last)) * SLOT, accumulator)
        gl.store(semaphore, 0)
    return finishes, accumulator
