"""From sums of [rows, columns] to the output: scales, bias, activation and stores.

`bias` is a side, like those in `scales`, that runs along N.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from narrowgemm_triton.device.epilogue import activate

from .compat import barrier, tma_store
from .fragments import column_indices, row_indices
from .scales import addresses, load_codes, values

_EXTREME = gl.constexpr(2.0**90)
_RELIEF = gl.constexpr(2.0**40)


@gluon.jit
def load_factors(like: gl.tensor, corner: gl.tuple, sides: gl.tuple, bias: gl.tuple, MODE: gl.constexpr) -> gl.tuple:
    """A tile's row scales, column scales and biases; a zero stands for each that the mode lacks."""
    ROWS: gl.constexpr = MODE.rows
    COLUMNS: gl.constexpr = MODE.columns
    matrix, row, column = corner
    rows, columns, biases = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    if ROWS.place == "after":
        rows = load_codes(sides[0], matrix, row, row_indices(like), 0, True, ROWS)
    if COLUMNS.place == "after" and COLUMNS.block == 0:
        columns = gl.load(addresses(sides[1], matrix, column, columns, 0))
    elif COLUMNS.place == "after":
        columns = load_codes(sides[1], matrix, column, column_indices(like), 0, True, COLUMNS)
    if len(bias) > 0:
        first, lines = (column, column_indices(like)) if MODE.swapped else (row, row_indices(like))
        biases = gl.load(addresses(bias, matrix, first, lines, 1), lines < bias[2] - first, 0)
    return rows, columns, biases


@gluon.jit
def finish(total: gl.tensor, factors: gl.tuple, MODE: gl.constexpr) -> gl.tensor:
    ROWS: gl.constexpr = MODE.rows
    COLUMNS: gl.constexpr = MODE.columns
    ACTIVATION: gl.constexpr = MODE.activation
    y, last = total.to(gl.float32), 1.0
    column: gl.tensor = values(factors[1], COLUMNS) if COLUMNS.place == "after" else 1.0
    if ROWS.place == "after" and COLUMNS.place == "after":
        # An extreme row scale is applied in two parts, so that only a true overflow gives infinity.
        row = values(factors[0], ROWS)
        huge, tiny = gl.abs(row) > _EXTREME, gl.abs(row) < 1 / _EXTREME
        if COLUMNS.block == 0:  # the second part joins the columns' one scale, if that pulls the other way
            huge, tiny = huge & (gl.abs(column) < 1), tiny & (gl.abs(column) > 1)
        y *= (row * gl.where(huge, 1 / _RELIEF, gl.where(tiny, _RELIEF, 1.0)))[:, None]
        last = gl.where(huge, _RELIEF, gl.where(tiny, 1 / _RELIEF, 1.0))[:, None]
        if COLUMNS.block == 0:
            last *= column
        else:
            y *= column[None, :]
    elif ROWS.place == "after":
        last = values(factors[0], ROWS)[:, None]
    elif COLUMNS.place == "after":
        last = column if COLUMNS.block == 0 else column[None, :]
    if len(factors[2].shape) > 0:
        y = gl.fma(y, last, factors[2].to(gl.float32).expand_dims(0 if MODE.swapped else 1))
    else:
        y *= last
    return activate(y, ACTIVATION)


@gluon.jit
def store_direct(
    out: gl.tensor,
    strides: gl.tuple,
    total: gl.tensor,
    factors: gl.tuple,
    corner: gl.tuple,
    sides: gl.tuple,
    MODE: gl.constexpr,
) -> None:
    """`strides` are by (matrix, row, column)."""
    if out.dtype.element_ty == gl.int32:
        y = total
    else:
        y = finish(total, factors, MODE).to(out.dtype.element_ty)
    for axis in gl.static_range(3):
        out += corner[axis].to(gl.int64) * strides[axis]
    rows, columns = row_indices(y), column_indices(y)
    inside = (rows < sides[0][2] - corner[1])[:, None] & (columns < sides[1][2] - corner[2])[None, :]
    gl.store(out + rows.to(gl.int64)[:, None] * strides[1] + columns.to(gl.int64)[None, :] * strides[2], y, inside)


@gluon.jit
def store_staged(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    TURN: gl.constexpr,
    total: gl.tensor,
    factors: gl.tuple,
    corner: gl.tuple,
    MODE: gl.constexpr,
) -> None:
    """Through a buffer whose last store has finished; TMA clips the tile at the edges."""
    y = finish(total, factors, MODE).to(out.dtype)
    matrix, row, column = corner
    buffer = staging.index(TURN % staging.shape[0])
    tma.store_wait(staging.shape[0] - 1)
    barrier()
    buffer.reshape(out.block_shape[1:]).store(y if MODE.swapped else y.permute([1, 0]))
    hopper.fence_async_shared()
    barrier()
    tma_store(out, [matrix, row, column] if MODE.swapped else [matrix, column, row], buffer)
