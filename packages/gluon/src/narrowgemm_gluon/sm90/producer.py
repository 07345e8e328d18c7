"""The prefill pipeline's TMA warp. A plain operand is (descriptor, its edge, lines from one matrix to the next)."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from .compat import tma_load
from .fragments import STEP
from .loads import load_left
from .overlap import await_predecessor, release_successor
from .ring import advance, atom_of, claim
from .stream_k import TILE_ROWS, job_count, locate


@gluon.jit
def _for_tile(
    tiles: tma.tensor_descriptor, edge: tma.tensor_descriptor, rest: gl.tensor, LINES: gl.constexpr
) -> gl.tuple:
    """The descriptor for a tile with `rest` lines to the operand's end, and how many lines it loads.

    TMA takes several times as long to fill a line past the end as to load one, so `edge` has only those that
    exist. What the stage holds in place of the others only feeds outputs that are not stored.
    """
    if rest < LINES:
        tiles = edge
    return tiles, gl.minimum(rest, LINES)


@gluon.jit
def produce(
    left: gl.tuple, right: gl.tuple, ring: gl.tuple, work: gl.tuple, TILE: gl.constexpr, MODE: gl.constexpr
) -> None:
    HALVES: gl.constexpr = MODE.right_bytes
    at = (gl.to_tensor(0), gl.to_tensor(1))
    for job in range(job_count(work)):
        _, corner, begin, end = locate(job, work, TILE.columns)
        rights, width = _for_tile(right[0], right[1], work[0] - corner[2], TILE.columns)
        if MODE.packed:
            lefts, height = left[0], TILE_ROWS
        else:
            lefts, height = _for_tile(left[0], left[1], work[1] - corner[1], TILE_ROWS)
        size = height * MODE.left_step_bytes + width * STEP * HALVES
        line = corner[0] * right[2] + corner[2]
        await_predecessor()
        release_successor()
        for step in range(begin * TILE.steps, gl.minimum(end * TILE.steps, work[5])):
            full = claim(ring, at, size)
            index = atom_of(ring, at[0], TILE.columns) if MODE.left_is_direct else at[0]
            load_left((lefts, left[1], left[2]), ring[1:], index, full, corner, step, True, MODE)
            for half in gl.static_range(HALVES):
                atom = ring[0].index(atom_of(ring, at[0], half * TILE.columns))
                tma_load(rights, [line, (step * HALVES + half) * 128], full, atom)
            at = advance(at, 1, ring)
