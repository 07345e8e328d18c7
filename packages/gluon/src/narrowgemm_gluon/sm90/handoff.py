"""Partial sums handed between the blocks that split one tile along K.

Each block saves its part and counts itself in; the last to arrive adds the parts in a fixed order. So no
block depends on another being resident, and the bits do not depend on timing.

The counters lie in the call's own uninitialized scratch, because zeroing them would cost a launch. A
counter is live only while its upper 56 bits hold a mark. Whoever finds no mark swaps it in, and the last
to arrive wipes it. Leftover bytes could pass for a live counter only by matching all 56 bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .compat import barrier

_MARK = gl.constexpr(0x7FF5_C3A9_6E1D_B700)


@gluon.jit
def carve(scratch: gl.tensor, sums: gl.tensor) -> gl.tuple:
    """Room for `sums` four-byte sums, and the counters that follow them."""
    parts = scratch.to(gl.pointer_type(gl.float32))
    return parts, (parts + sums).to(gl.pointer_type(gl.int64))


@gluon.jit
def _register_order(count: gl.constexpr) -> gl.tensor:
    return gl.arange(0, count, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))


@gluon.jit
def save(to: gl.tensor, part: gl.tensor) -> None:
    """Parts travel in register order, 16 bytes to a thread."""
    ROWS: gl.constexpr = part.shape[0]
    COLUMNS: gl.constexpr = part.shape[1]
    index = _register_order(ROWS * COLUMNS)
    flat = part.reshape([ROWS // 16, 2, 8, COLUMNS // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([ROWS * COLUMNS])
    gl.store(
        to.to(gl.pointer_type(part.dtype)) + index, gl.convert_layout(flat, index.type.layout, assert_trivial=True)
    )


@gluon.jit
def restore(source: gl.tensor, like: gl.tensor, exists: gl.tensor = None) -> gl.tensor:
    ROWS: gl.constexpr = like.shape[0]
    COLUMNS: gl.constexpr = like.shape[1]
    addresses = source.to(gl.pointer_type(like.dtype)) + _register_order(ROWS * COLUMNS)
    if exists is None:
        flat = gl.load(addresses, cache_modifier=".cg")
    else:
        flat = gl.load(addresses, exists, 0, cache_modifier=".cg")
    part = flat.reshape([COLUMNS // 8, ROWS // 16, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape([ROWS, COLUMNS])
    return gl.convert_layout(part, like.type.layout, assert_trivial=True)


@gluon.jit
def glance(counter: gl.tensor) -> gl.tensor:
    """The counter's bits, for `mark`. Take them early, so that the load costs no wait."""
    return gl.load(counter, volatile=True)


@gluon.jit
def mark(counter: gl.tensor, seen: gl.tensor) -> None:
    """Make the counter live. The swap fails only if another block has done so, and then it is never 0."""
    unmarked = gl.where((seen & ~255) == _MARK, 0, seen)
    gl.atomic_cas(counter, unmarked, gl.to_tensor(_MARK), sem="relaxed")


@gluon.jit
def arrives_last(counter: gl.tensor, parts: gl.tensor) -> gl.tensor:
    """Count this block in, once it has marked the counter and saved its part."""
    barrier()
    return gl.atomic_add(counter, 1, sem="acq_rel") == parts.to(gl.int64) + (_MARK - 1)


@gluon.jit
def others_arrive_soon(counter: gl.tensor, parts: gl.tensor, POLLS: gl.constexpr) -> gl.tensor:
    """Whether all other parts are saved within a bounded wait, which spares this block saving its own."""
    polls, arrived = gl.to_tensor(0), gl.to_tensor(False)
    while (polls < POLLS) & ~arrived:
        arrived = gl.atomic_add(counter, 0, sem="acquire") == parts.to(gl.int64) + (_MARK - 1)
        polls += 1
    return arrived


@gluon.jit
def wipe(counter: gl.tensor) -> None:
    gl.store(counter, 0)
