"""Programmatic dependent launch: a kernel starts while the one before it in the stream still runs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .warp import LANES, thread

_PREFETCH = gl.constexpr("{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0")
_LONGEST_PREFETCH = gl.constexpr(1 << 20)
_LINE_BYTES = gl.constexpr(128)


@gluon.jit
def grid_dependency_wait() -> None:
    """Wait for the preceding kernel to end. Nothing in global memory may be read or written before this."""
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def launch_dependents() -> None:
    """Let the next kernel start, once every block has said so or ended."""
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def prefetch_rows(start: gl.tensor, pitch: gl.tensor, rows: gl.tensor, size: gl.tensor) -> None:
    """Ask the L2 for `size` bytes of up to 128 rows, `pitch` bytes apart, if they are 16-byte aligned.

    Unlike a load, this is safe while the preceding kernel may still be writing: the L2 is coherent.
    """
    row = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    address = start.to(gl.int64) + row.to(gl.int64) * pitch
    size = gl.minimum(size, _LONGEST_PREFETCH).to(gl.int32) & ~15
    sizes = gl.where((row < rows) & (address & 15 == 0), size, 0)
    gl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [address, sizes], gl.int32, False, 1)


@gluon.jit
def prefetch_lines(start: gl.tensor, pitch: gl.tensor, rows: gl.tensor, size: gl.tensor, ROWS: gl.constexpr) -> None:
    """The same for up to ROWS short rows, a cache line at a time. In TMA, the first loads would queue behind them."""
    SHARERS: gl.constexpr = 4 * LANES // ROWS
    row = start + gl.minimum(thread() // SHARERS, rows - 1).to(gl.int64) * pitch
    for offset in range(thread() % SHARERS * _LINE_BYTES, size, SHARERS * _LINE_BYTES):
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [row + offset], gl.int32, False, 1)
