"""Scales, read where they lie, with any strides and of any type: those of the main loop, then those of the epilogue."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgemm_triton.device.elements import decode

from .. import traits
from ..ptx.fragments import K_TILE, WARPGROUP_ROWS, column_indices, row_indices
from .row_order import RUN, given_rows
from .scheduler import Tile

BATCH = gl.constexpr(4)  # K tiles whose scales are loaded together
_SPAN = gl.constexpr(traits.SPAN)
_EXTREME = gl.constexpr(2.0**90)
_RELIEF = gl.constexpr(2.0**40)


class Strided(NamedTuple):
    """A tensor of [matrix, row of its operand, group along K]. A bias lacks the last axis.

    `order` is one of `row_order`'s, if the kernel's rows are not the tensor's.
    """

    pointer: gl.tensor
    matrix_stride: gl.tensor
    row_stride: gl.tensor
    group_stride: gl.tensor
    order: gl.tuple = ()


class ScaleTensors(NamedTuple):
    """A kernel's argument. `rows` are operand A's scales, and `columns` operand B's.

    A may also have `zero_points`, and scales that TMA loads from the bytes at `packed`.
    """

    rows: Strided
    columns: Strided
    zero_points: gl.tuple
    packed: gl.tensor


class Scales(NamedTuple):
    """The same, with the K at which their groups end."""

    rows: Strided
    columns: Strided
    zero_points: gl.tuple
    packed: gl.tensor
    k: gl.tensor


class ScaleBatch(NamedTuple):
    """The stored codes for BATCH K tiles, spread over the lanes. The functions `*_at` pick out one K tile's."""

    rows: gl.tuple
    zero_points: gl.tuple
    columns: gl.tuple


class DequantCodes(NamedTuple):
    """For each scale group of a K tile: a scale to fold in, unless it is packed, and a zero point as a 16-bit float."""

    scales: gl.tuple
    zero_points: gl.tuple


class ColumnCodes(NamedTuple):
    """A K tile's codes, for each chunk of columns or for each span. The tile starts `offset` into its first span.

    A span of gated columns has two: its gate rows', and its up rows'.
    """

    offset: gl.tensor
    codes: gl.tuple


class OutputScales(NamedTuple):
    """The stored codes that the epilogue applies."""

    rows: gl.tensor
    columns: gl.tensor


@gluon.jit
def scales_of(tensors: ScaleTensors, k: gl.tensor) -> Scales:
    return Scales(tensors.rows, tensors.columns, tensors.zero_points, tensors.packed, k)


@gluon.jit
def addresses(tensor: Strided, matrix: gl.tensor, first: gl.tensor, rows: gl.tensor, BLOCK: gl.constexpr) -> gl.tensor:
    """Of rows `first + rows`, where BLOCK share an entry. Kept apart, constant `rows` become immediate offsets."""
    base = tensor.pointer + matrix.to(gl.int64) * tensor.matrix_stride
    if BLOCK > 0 and len(tensor.order) > 0:
        found = base + (given_rows(tensor.order, first + rows) // BLOCK).to(gl.int64) * tensor.row_stride
    elif BLOCK == 1:
        found = base + first.to(gl.int64) * tensor.row_stride + rows.to(gl.int64) * tensor.row_stride
    elif BLOCK == 0:
        found = base + 0 * rows
    else:
        found = base + ((first + rows) // BLOCK).to(gl.int64) * tensor.row_stride
    return found


@gluon.jit
def _load_codes(
    tensor: Strided, matrix: gl.tensor, first: gl.tensor, rows: gl.tensor, limit: gl.tensor,
    group: gl.tensor, exists: gl.tensor, SCALING: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Stored bits, and 0 from row `limit` on or unless the group `exists`."""
    BLOCK: gl.constexpr = SCALING.block
    existing = gl.minimum(rows, limit - first - 1) if len(tensor.order) > 0 else rows
    found = addresses(tensor, matrix, first, existing, BLOCK) + gl.to_tensor(group).to(gl.int64) * tensor.group_stride
    return gl.load(found, (rows < limit - first) & exists, 0)


@gluon.jit
def _decoded(codes: gl.tensor, SCALING: gl.constexpr) -> gl.tensor:
    TYPE: gl.constexpr = SCALING.stored_as
    return decode(codes, TYPE)


@gluon.jit
def _lane() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, True, 1)


@gluon.jit
def _load_groups(
    tensor: Strided, tile: Tile, first: gl.tensor, k: gl.tensor, like: gl.tensor, SCALING: gl.constexpr
) -> gl.tuple:
    """The rows' codes for each group of this lane's K tile of a batch."""
    GROUPS: gl.constexpr = SCALING.per_k_tile
    codes: gl.tuple = ()
    for i in gl.static_range(GROUPS):
        group = (first + _lane() % BATCH) * GROUPS + i
        exists = group * SCALING.group < k
        codes += (
            _load_codes(tensor, tile.matrix, tile.row, row_indices(like), tile.row_limit, group, exists, SCALING),
        )
    return codes


@gluon.jit
def load_batch(scales: Scales, tile: Tile, first: gl.tensor, accumulator: gl.tuple, TRAITS: gl.constexpr) -> ScaleBatch:
    """The codes for BATCH K tiles from `first` on, for an accumulator in pieces of equal width.

    A load takes longer than a K tile, and registers are short. So the four lanes that hold the same row, or four of
    the eight that hold the same column, each load those of another K tile.
    """
    ROWS: gl.constexpr = TRAITS.rows
    COLUMNS: gl.constexpr = TRAITS.columns
    rows: gl.tuple = ()
    zero_points: gl.tuple = ()
    columns: gl.tuple = ()
    if (ROWS.place == "mainloop" or ROWS.place == "folded") and TRAITS.packed_scales.count == 0:
        rows = _load_groups(scales.rows, tile, first, scales.k, accumulator[0], ROWS)
    if TRAITS.zero_points:
        zero_points = _load_groups(scales.zero_points, tile, first, scales.k, accumulator[0], ROWS)
    group = first + _lane() // 4 % BATCH
    exists, limit = group * K_TILE < scales.k, tile.column_limit
    if COLUMNS.per_span:
        start, indices = tile.column // _SPAN * _SPAN, _lane() % 4 * _SPAN
        if TRAITS.gated_columns:
            indices = _lane() % 4 // 2 * _SPAN + _lane() % 2 * RUN
        columns = (_load_codes(scales.columns, tile.matrix, start, indices, limit, group, exists, COLUMNS),)
    elif COLUMNS.place == "mainloop" and not TRAITS.stages_token_scales:
        for i in gl.static_range(len(accumulator)):
            indices = column_indices(accumulator[0]) + i * accumulator[0].shape[1]
            columns += (_load_codes(scales.columns, tile.matrix, tile.column, indices, limit, group, exists, COLUMNS),)
    return ScaleBatch(rows, zero_points, columns)


@gluon.jit
def _from_lane(codes: gl.tensor, lane: gl.tensor) -> gl.tensor:
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [codes.to(gl.int32), lane], gl.int32, False, 1).to(codes.dtype)


@gluon.jit
def _rows_from_lane(codes: gl.tuple, k_tile: gl.tensor) -> gl.tuple:
    return [_from_lane(some, (_lane() & ~3) + k_tile) for some in codes]


@gluon.jit
def rows_at(batch: ScaleBatch, held: gl.tuple, k_tile: gl.tensor, TRAITS: gl.constexpr) -> gl.tuple:
    """The rows' codes for each partial accumulator of a K tile. Packed ones are in `held`, from `read_slot`."""
    if TRAITS.rows.place != "mainloop":
        codes: gl.tuple = ()
    elif TRAITS.packed_scales.count > 0:
        codes = held.scales
    else:
        codes = _rows_from_lane(batch.rows, k_tile)
    return codes


@gluon.jit
def dequant_codes_at(batch: ScaleBatch, k_tile: gl.tensor, TRAITS: gl.constexpr) -> DequantCodes:
    TYPE: gl.constexpr = gl.float16 if TRAITS.b_type == "float16" else gl.bfloat16
    floats = [decode(some, "int8").to(TYPE).to(gl.uint16, bitcast=True).to(gl.int32) for some in batch.zero_points]
    scales = _rows_from_lane(batch.rows, k_tile) if TRAITS.rows.place == "folded" else ()
    return DequantCodes(scales, _rows_from_lane(floats, k_tile))


@gluon.jit
def columns_at(batch: ScaleBatch, k_tile: gl.tensor, tile: Tile, TRAITS: gl.constexpr) -> ColumnCodes:
    SPANS: gl.constexpr = TRAITS.spans * (2 if TRAITS.gated_columns else 1)
    offset = tile.column % _SPAN
    if TRAITS.columns.per_span:
        codes: gl.tuple = ()
        for span in gl.static_range(SPANS):
            codes += (_from_lane(batch.columns[0], span + 4 * k_tile),)
    else:
        codes = [_from_lane(some, (_lane() & 3) + 4 * k_tile) for some in batch.columns]
    return ColumnCodes(offset, codes)


@gluon.jit
def _of_span(by_span: gl.tuple, offset: gl.tensor, COLUMN: gl.constexpr) -> gl.tensor:
    """The entry for a column of a tile that starts `offset` into its first span."""
    found = by_span[COLUMN // _SPAN]
    if COLUMN % _SPAN > 0:
        found = gl.where(offset >= _SPAN - COLUMN % _SPAN, by_span[COLUMN // _SPAN + 1], found)
    return found


@gluon.jit
def _add(accumulator: gl.tensor, partial: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("add.rn.f32 $0, $1, $2;", "=f,f,f", [accumulator, partial], gl.float32, False, 1)


@gluon.jit
def _add_scaled(accumulator: gl.tensor, partial: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [partial, factor, accumulator], gl.float32, False, 1
    )


@gluon.jit
def promote(
    accumulator: gl.tuple, partial: gl.tuple, rows: gl.tuple, columns: ColumnCodes,
    GROUP: gl.constexpr, START: gl.constexpr, TRAITS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """`accumulator` plus `partial` under the scales of a K tile's GROUP, for the tile's columns from START on.

    The arithmetic is opaque to the compiler, so that it stays ahead of the next wgmma into `partial`.
    """
    ROWS: gl.constexpr = TRAITS.rows
    COLUMNS: gl.constexpr = TRAITS.columns
    WIDTH: gl.constexpr = accumulator[0].shape[1]
    LAYOUT: gl.constexpr = accumulator[0].type.layout
    ALIGNMENT: gl.constexpr = TRAITS.span_alignment
    row = gl.full(accumulator[0].shape, 1.0, gl.float32, LAYOUT)
    if ROWS.place == "mainloop":
        row *= gl.convert_layout(_decoded(rows[GROUP], ROWS), gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    if COLUMNS.per_span:
        by_span = [row * _decoded(code, COLUMNS) for code in columns.codes]
    added: gl.tuple = ()
    for i in gl.static_range(len(accumulator)):
        if COLUMNS.per_span and TRAITS.gated_columns:
            added += (_add_scaled(accumulator[i], partial[i], by_span[(START + i * WIDTH) // _SPAN * 2 + i % 2]),)
        elif COLUMNS.per_span:
            factor = _of_span(by_span, columns.offset, (START + i * WIDTH) // ALIGNMENT * ALIGNMENT)
            added += (_add_scaled(accumulator[i], partial[i], factor),)
        elif COLUMNS.place == "mainloop":
            added += (_add_scaled(accumulator[i], partial[i], row * _decoded(columns.codes[i], COLUMNS)[None, :]),)
        elif ROWS.place == "mainloop":
            added += (_add_scaled(accumulator[i], partial[i], row),)
        else:
            added += (_add(accumulator[i], partial[i]),)
    return added


@gluon.jit
def prefetch_entries(
    tensor: Strided, matrix: gl.tensor, first: gl.tensor, limit: gl.tensor, COUNT: gl.constexpr, BLOCK: gl.constexpr
) -> None:
    """The entries of COUNT rows, into the L1 now, so that the epilogue does not wait on memory while wgmma idles."""
    rows = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) * 8 % COUNT
    found = addresses(tensor, matrix, gl.to_tensor(0), gl.minimum(first + rows, limit - 1), BLOCK)
    gl.inline_asm_elementwise("prefetch.global.L1 [$1]; // $0", "=r,l", [found], gl.int32, False, 1)


@gluon.jit
def prefetch_output_scales(scales: Scales, tile: Tile, TRAITS: gl.constexpr) -> None:
    """For one warpgroup's rows."""
    if TRAITS.rows.place == "epilogue":
        prefetch_entries(scales.rows, tile.matrix, tile.row, tile.row_limit, WARPGROUP_ROWS, TRAITS.rows.block)
    if TRAITS.columns.place == "epilogue":
        prefetch_entries(
            scales.columns, tile.matrix, tile.column, tile.column_limit, TRAITS.width, TRAITS.columns.block
        )


@gluon.jit
def load_output_scales(like: gl.tensor, scales: Scales, tile: Tile, TRAITS: gl.constexpr) -> OutputScales:
    """For a piece of the accumulator of the shape of `like`, which starts at the tile's origin."""
    ROWS: gl.constexpr = TRAITS.rows
    COLUMNS: gl.constexpr = TRAITS.columns
    rows, columns = gl.to_tensor(0), gl.to_tensor(0)
    if ROWS.place == "epilogue":
        rows = _load_codes(scales.rows, tile.matrix, tile.row, row_indices(like), tile.row_limit, 0, True, ROWS)
    if COLUMNS.place == "epilogue" and COLUMNS.block == 0:
        columns = gl.load(addresses(scales.columns, tile.matrix, tile.column, columns, 0))
    elif COLUMNS.place == "epilogue":
        indices = column_indices(like)
        columns = _load_codes(scales.columns, tile.matrix, tile.column, indices, tile.column_limit, 0, True, COLUMNS)
    return OutputScales(rows, columns)


@gluon.jit
def apply_output_scales(
    accumulator: gl.tensor, codes: OutputScales, TRAITS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Two float32 factors whose product is the GEMM's value. The caller fuses that multiplication with its bias."""
    ROWS: gl.constexpr = TRAITS.rows
    COLUMNS: gl.constexpr = TRAITS.columns
    y, last = accumulator.to(gl.float32), 1.0
    if TRAITS.accumulator_factor != 1:
        y *= TRAITS.accumulator_factor
    column: gl.tensor = _decoded(codes.columns, COLUMNS) if COLUMNS.place == "epilogue" else 1.0
    if ROWS.place == "epilogue" and COLUMNS.place == "epilogue":
        # An extreme row scale is applied in two parts, so that only a true overflow gives infinity.
        row = _decoded(codes.rows, ROWS)
        huge, tiny = gl.abs(row) > _EXTREME, gl.abs(row) < 1 / _EXTREME
        if COLUMNS.block == 0:  # the second part joins the columns' one scale, if that pulls the other way
            huge, tiny = huge & (gl.abs(column) < 1), tiny & (gl.abs(column) > 1)
        y *= (row * gl.where(huge, 1 / _RELIEF, gl.where(tiny, _RELIEF, 1.0)))[:, None]
        last = gl.where(huge, _RELIEF, gl.where(tiny, 1 / _RELIEF, 1.0))[:, None]
        if COLUMNS.block == 0:
            last *= column
        else:
            y *= column[None, :]
    elif ROWS.place == "epilogue":
        last = _decoded(codes.rows, ROWS)[:, None]
    elif COLUMNS.place == "epilogue":
        last = column if COLUMNS.block == 0 else column[None, :]
    return y, last
