"""Scales, read where they lie: any strides, any type.

A side is one operand's (scales, (matrix, line, group) strides, line count), and `sides` is (the rows' side,
the columns' side, K). A `corner` is the (matrix, row, column) at which a tile starts.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgemm_triton.elements import decode

from .fragments import STEP, column_indices, row_indices

RUN = gl.constexpr(4)


@gluon.jit
def addresses(side: gl.tuple, matrix: gl.tensor, first: gl.tensor, lines: gl.tensor, BLOCK: gl.constexpr) -> gl.tensor:
    """Kept apart from `first`, constant `lines` become immediate offsets."""
    base, strides = side[0] + matrix.to(gl.int64) * side[1][0], side[1]
    if BLOCK == 1:
        found = base + first.to(gl.int64) * strides[1] + lines.to(gl.int64) * strides[1]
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
def load_run(sides: gl.tuple, corner: gl.tuple, first: gl.tensor, panels: gl.tuple, MODE: gl.constexpr) -> gl.tuple:
    """The rows' and each panel's codes for RUN steps from `first` on, for `rows_at` and `columns_at`.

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
        rows += (load_codes(sides[0], matrix, row, row_indices(panels[0]), group, exists, ROWS),)
    for i in gl.static_range(len(panels) * (COLUMNS.place == "step")):
        lines = gl.to_tensor(0) if COLUMNS.uniform else column_indices(panels[i])
        group = first + _lane() // 4 % RUN
        columns += (load_codes(sides[1], matrix, column + 128 * i, lines, group, group * STEP < sides[2], COLUMNS),)
    return rows, columns


@gluon.jit
def _from_lane(codes: gl.tensor, lane: gl.tensor) -> gl.tensor:
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [codes.to(gl.int32), lane], gl.int32, False, 1).to(codes.dtype)


@gluon.jit
def rows_at(run: gl.tuple, step: gl.tensor) -> gl.tuple:
    return [_from_lane(codes, (_lane() & ~3) + step) for codes in run[0]]


@gluon.jit
def columns_at(run: gl.tuple, step: gl.tensor, PANEL: gl.constexpr) -> gl.tuple:
    codes: gl.tuple = ()
    if len(run[1]) > 0:
        codes = (_from_lane(run[1][PANEL], (_lane() & 3) + 4 * step),)
    return codes


@gluon.jit
def accumulate(total: gl.tensor, short: gl.tensor, rows: gl.tuple, columns: gl.tuple, MODE: gl.constexpr) -> gl.tensor:
    """`total` plus `short` under a step's scales. Opaque, so that it stays ahead of the next wgmma on `short`."""
    ROWS: gl.constexpr = MODE.rows
    COLUMNS: gl.constexpr = MODE.columns
    if ROWS.place == "step" or COLUMNS.place == "step":
        factor = gl.full(total.shape, 1.0, gl.float32, total.type.layout)
        if ROWS.place == "step":
            factor *= gl.convert_layout(
                values(rows[0], ROWS), gl.SliceLayout(1, total.type.layout), assert_trivial=True
            )[:, None]
        if COLUMNS.uniform:
            factor *= values(columns[0], COLUMNS)
        elif COLUMNS.place == "step":
            factor *= values(columns[0], COLUMNS)[None, :]
        total = gl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [short, factor, total], gl.float32, False, 1
        )
    else:
        total = gl.inline_asm_elementwise("add.rn.f32 $0, $1, $2;", "=f,f,f", [total, short], gl.float32, False, 1)
    return total
