"""Scales, read where they lie: any strides, any type.

A side is one operand's (scales, (matrix, line, group) strides, line count), and `sides` is (the rows' side,
the columns' side, K). A `corner` is the (matrix, row, column) at which a tile starts.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgemm_triton.device.elements import decode

from .fragments import STEP, column_indices, row_indices

RUN = gl.constexpr(4)
_SPAN = gl.constexpr(128)  # columns that share a scale, if they are `spanned`


@gluon.jit
def addresses(side: gl.tuple, matrix: gl.tensor, first: gl.tensor, lines: gl.tensor, BLOCK: gl.constexpr) -> gl.tensor:
    """Kept apart from `first`, constant `lines` become immediate offsets."""
    base, strides = side[0] + matrix.to(gl.int64) * side[1][0], side[1]
    if BLOCK == 1:
        found = base + first.to(gl.int64) * strides[1] + lines.to(gl.int64) * strides[1]
    elif BLOCK == 0:
        found = base + 0 * lines
    else:
        found = base + ((first + lines) // BLOCK).to(gl.int64) * strides[1]
    return found


@gluon.jit
def load_codes(
    side: gl.tuple,
    matrix: gl.tensor,
    first: gl.tensor,
    lines: gl.tensor,
    group: gl.tensor,
    exists: gl.tensor,
    SCALING: gl.constexpr,
) -> gl.tensor:
    """Stored bits, and 0 past an edge."""
    BLOCK: gl.constexpr = SCALING.block
    found = addresses(side, matrix, first, lines, BLOCK) + gl.to_tensor(group).to(gl.int64) * side[1][2]
    return gl.load(found, (lines < side[2] - first) & exists, 0)


@gluon.jit
def values(codes: gl.tensor, SCALING: gl.constexpr) -> gl.tensor:
    TYPE: gl.constexpr = SCALING.stored_as
    return decode(codes, TYPE)


@gluon.jit
def _lane() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, True, 1)


@gluon.jit
def load_run(sides: gl.tuple, corner: gl.tuple, first: gl.tensor, sums: gl.tuple, MODE: gl.constexpr) -> gl.tuple:
    """The rows' and the columns' codes for RUN steps from `first` on, for `rows_at` and `columns_at`.

    A load takes longer than a step, and registers are short. So the four lanes that hold the same row, or
    four of the eight that hold the same column, each load another step. MX rows have four codes a step.
    """
    ROWS: gl.constexpr = MODE.rows
    COLUMNS: gl.constexpr = MODE.columns
    COUNT: gl.constexpr = 4 if ROWS.place == "folded" else 1 if ROWS.place == "step" else 0
    matrix, row, column = corner
    rows: gl.tuple = ()
    columns: gl.tuple = ()
    for i in gl.static_range(COUNT):
        group = (first + _lane() % RUN) * COUNT + i
        exists = group * (STEP // COUNT) < sides[2]
        rows += (load_codes(sides[0], matrix, row, row_indices(sums[0]), group, exists, ROWS),)
    group = first + _lane() // 4 % RUN
    exists = group * STEP < sides[2]
    if COLUMNS.spanned:
        columns = (load_codes(sides[1], matrix, column // _SPAN * _SPAN, _lane() % 4 * _SPAN, group, exists, COLUMNS),)
    elif COLUMNS.place == "step":
        for i in gl.static_range(len(sums)):
            lines = column_indices(sums[0]) + i * sums[0].shape[1]
            columns += (load_codes(sides[1], matrix, column, lines, group, exists, COLUMNS),)
    return rows, columns


@gluon.jit
def _from_lane(codes: gl.tensor, lane: gl.tensor) -> gl.tensor:
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [codes.to(gl.int32), lane], gl.int32, False, 1).to(codes.dtype)


@gluon.jit
def rows_at(run: gl.tuple, step: gl.tensor) -> gl.tuple:
    return [_from_lane(codes, (_lane() & ~3) + step) for codes in run[0]]


@gluon.jit
def columns_at(run: gl.tuple, step: gl.tensor, corner: gl.tuple, MODE: gl.constexpr) -> gl.tuple:
    """Codes for each of the sums; or how far into its first span the tile starts, and each span's code."""
    SPANS: gl.constexpr = MODE.spans
    if MODE.columns.spanned:
        codes: gl.tuple = (corner[2] % _SPAN,)
        for span in gl.static_range(SPANS):
            codes += (_from_lane(run[1][0], span + 4 * step),)
    else:
        codes = [_from_lane(some, (_lane() & 3) + 4 * step) for some in run[1]]
    return codes


@gluon.jit
def _of_span(by_span: gl.tuple, offset: gl.tensor, COLUMN: gl.constexpr) -> gl.tensor:
    """The entry for a column of a tile that starts `offset` into its first span."""
    found = by_span[COLUMN // _SPAN]
    if COLUMN % _SPAN > 0:
        found = gl.where(offset >= _SPAN - COLUMN % _SPAN, by_span[COLUMN // _SPAN + 1], found)
    return found


@gluon.jit
def _add(total: gl.tensor, short: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("add.rn.f32 $0, $1, $2;", "=f,f,f", [total, short], gl.float32, False, 1)


@gluon.jit
def _add_scaled(total: gl.tensor, short: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [short, factor, total], gl.float32, False, 1
    )


@gluon.jit
def accumulate(
    total: gl.tuple, short: gl.tuple, rows: gl.tuple, columns: gl.tuple, START: gl.constexpr, MODE: gl.constexpr
) -> gl.tuple:
    """`total` plus `short` under a step's scales, for the tile's columns from START on.

    It is opaque, so that it stays ahead of the next wgmma on `short`.
    """
    ROWS: gl.constexpr = MODE.rows
    COLUMNS: gl.constexpr = MODE.columns
    WIDTH: gl.constexpr = total[0].shape[1]
    LAYOUT: gl.constexpr = total[0].type.layout
    row = gl.full(total[0].shape, 1.0, gl.float32, LAYOUT)
    if ROWS.place == "step":
        row *= gl.convert_layout(values(rows[0], ROWS), gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    if COLUMNS.spanned:
        by_span = [row * values(code, COLUMNS) for code in columns[1:]]
    added: gl.tuple = ()
    for i in gl.static_range(len(total)):
        if COLUMNS.spanned:
            factor = _of_span(by_span, columns[0], (START + i * WIDTH) // MODE.grain * MODE.grain)
            added += (_add_scaled(total[i], short[i], factor),)
        elif COLUMNS.place == "step":
            added += (_add_scaled(total[i], short[i], row * values(columns[i], COLUMNS)[None, :]),)
        elif ROWS.place == "step":
            added += (_add_scaled(total[i], short[i], row),)
        else:
            added += (_add(total[i], short[i]),)
    return added
