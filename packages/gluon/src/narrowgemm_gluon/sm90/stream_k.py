"""The prefill schedule. Persistent blocks share out the first `split` tiles by K, then take whole ones.

A tile's K is `groups` groups. `work` is (columns, rows, groups, split, tiles, steps). Where any tile is split,
every block has at least one group of the split tiles.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

TILE_ROWS = gl.constexpr(128)
_BAND_COLUMNS = gl.constexpr(2048)  # tiles cover this many columns before moving to other rows, to stay in the L2


@gluon.jit
def _share(work: gl.tuple) -> gl.tuple:
    """This block's range of groups in the split tiles, and how many tiles that touches."""
    groups, split = work[2], work[3]
    block, blocks = gl.program_id(0), gl.num_programs(0)
    low, high = block * split * groups // blocks, (block + 1) * split * groups // blocks
    return low, high, gl.where(high > low, (high - 1) // groups - low // groups + 1, 0)


@gluon.jit
def job_count(work: gl.tuple) -> gl.tensor:
    return _share(work)[2] + gl.cdiv(work[4] - work[3] - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def locate(job: gl.tensor, work: gl.tuple, COLUMNS: gl.constexpr) -> gl.tuple:
    """A job's tile, that tile's corner as (matrix, row, column), and the job's range of groups.

    Split tiles come last one first, so the early parts of a tile are ready when its final part ends.
    """
    columns, rows, groups, split = work[:4]
    low, high, touched = _share(work)
    whole = job >= touched
    tile = gl.where(whole, split + gl.program_id(0) + (job - touched) * gl.num_programs(0), (high - 1) // groups - job)
    begin = gl.where(whole, 0, gl.maximum(low - tile * groups, 0))
    end = gl.where(whole, groups, gl.minimum(high - tile * groups, groups))
    BAND: gl.constexpr = _BAND_COLUMNS // COLUMNS
    across, down = gl.cdiv(columns, COLUMNS), gl.cdiv(rows, TILE_ROWS)
    matrix, in_matrix = tile // (across * down), tile % (across * down)
    band, in_band = in_matrix // (BAND * down) * BAND, in_matrix % (BAND * down)
    width = gl.minimum(across - band, BAND)
    corner = (matrix, in_band // width * TILE_ROWS, (band + in_band % width) * COLUMNS)
    return tile, corner, begin, end


@gluon.jit
def sharers(tile: gl.tensor, work: gl.tuple) -> gl.tuple:
    """The first and last block that have a part of a split tile."""
    groups, split, blocks = work[2], work[3], gl.num_programs(0)
    first = ((tile * groups + 1) * blocks - 1) // (split * groups)
    return first, ((tile + 1) * groups * blocks - 1) // (split * groups)
