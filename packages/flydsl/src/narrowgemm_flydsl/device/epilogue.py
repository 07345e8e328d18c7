"""From accumulators to outputs: float scales, bias, activation and one rounding."""

import math
from collections.abc import Sequence

import flydsl.expr as fx
from flydsl.expr import rocdl

from narrowgemm_formats import ceil_div

from ..variants import FRAGMENT, RUN, EpilogueTraits, Variant, is_mx
from .memory import FLOATS, lds_load, lds_store
from .tracing import Value, joined, least, pieces
from .work import Work

_SILU_RATE = -math.log2(math.e)
_GELU_RATE = _SILU_RATE * 2 * math.sqrt(2 / math.pi)
_ONE = 127  # the exponent field of 1.0


def _activate(y: Value, activation: str) -> Value:
    """Each passes a NaN on. The hardware's own exp2 and reciprocal need no device library."""
    if activation == "relu":
        return (y < 0.0).select(fx.Float32(0), y)
    cubic, linear = fx.Float32(0.044715 * _GELU_RATE), fx.Float32(_GELU_RATE)
    power = y * (_SILU_RATE if activation == "silu" else fx.math.fma(y * y, cubic, linear))
    growth = fx.Float32(rocdl.exp2(fx.Float32.ir_type, power.ir_value()))
    return y * fx.Float32(rocdl.rcp(fx.Float32.ir_type, growth + 1.0))


def finish(y: Value, bias: Value, epilogue: EpilogueTraits) -> Value:
    """`y` and `bias` are float32 vectors."""
    if bias is not None:
        y = y + bias
    if epilogue.activation is not None:
        y = fx.Vector.from_elements([_activate(element, epilogue.activation) for element in y])
    return y.to(FLOATS[epilogue.out])


def _exponent(scale: Value) -> Value:
    return (scale.bitcast(fx.Uint32) >> 23) & 0xFF


def _power(exponent: Value) -> Value:
    return (exponent << 23).bitcast(fx.Float32)


def _roots(scale: Value) -> list[Value]:
    """Two factors of about equal size, the first a power of two.

    Multiplying by one factor of each operand's scale at a time overflows or underflows only if the result does.
    """
    half = (_exponent(scale) + _ONE) >> 1
    return [_power(half), scale * _power(2 * _ONE - half)]


def as_mx_scale(scale: Value) -> Value:
    """A float scale's exponent, for the matrix instruction to apply: then accumulators have their true size."""
    return least(_exponent(scale), 2 * _ONE - 1)


def _column_count(variant: Variant) -> int:
    return ceil_div(variant.config.n, variant.threads) * variant.threads


def column_table_bytes(variant: Variant) -> int:
    tables = 2 * (not is_mx(variant.w)) + (variant.epilogue.bias is not None)
    return tables * 4 * _column_count(variant)


class Epilogue:
    """Making one starts the loads of the tile's bias and column scales, an entry to a thread.

    They pass through tables in LDS at `address`, which lets them have any stride and leaves no global load for the end.
    """

    def __init__(self, work: Work, address: int) -> None:
        variant = work.variant
        self._work, self._address, self._table_bytes = work, address, 4 * _column_count(variant)
        columns = [work.thread + first for first in range(0, variant.config.n, variant.threads)]
        self._scales = [] if is_mx(variant.w) else [work.w_scale.entry(column, fx.Float32) for column in columns]
        self._biases = []
        if work.bias is not None and variant.epilogue.bias is not None:
            self._biases = [work.bias.entry(column, FLOATS[variant.epilogue.bias]) for column in columns]

    def write_tables(self) -> None:
        """A barrier must follow."""
        tables = [*zip(*map(_roots, self._scales), strict=True)]
        tables.append(tuple(bias.to(fx.Float32) for bias in self._biases))
        for index, entry in enumerate(entry for table in tables for entry in table):
            lds_store(self._address + 4 * self._work.thread, 4 * index * self._work.variant.threads, entry)

    def column_terms(self, column: Value) -> list[Value]:
        """What `outputs` needs to know of `RUN` columns of the tile."""
        tables = range(self._address, self._address + column_table_bytes(self._work.variant), self._table_bytes)
        return [joined([lds_load(table + 4 * column, part, fx.Float32, 4) for part in (0, 16)]) for table in tables]

    def row_terms(self, scale: Value) -> list[Value]:
        """The factors of a row's float scale that the main loop has not applied."""
        return [scale * _power(2 * _ONE - as_mx_scale(scale))] if is_mx(self._work.variant.w) else _roots(scale)

    def outputs(self, acc: Value, row_terms: Sequence[Value], column_terms: Sequence[Value]) -> list[Value]:
        """`RUN` outputs of a row, in pieces of 16 bytes."""
        for index, factor in enumerate(row_terms):
            acc = acc * (column_terms[index] * factor if self._scales else factor)
        y = finish(acc, column_terms[-1] if self._biases else None, self._work.variant.epilogue)
        return pieces(y.bitcast(fx.Int32), 4)

    def store(self, acc: Sequence[Sequence[Value]], row_scales: Sequence[Value], lane_column: Value) -> None:
        """Straight from registers. `acc[i][j]` is the lane's `j`th run of outputs in its `i`th row."""
        work = self._work
        size, buffer = work.variant.epilogue.out.itemsize, work.out.buffer()
        columns_per_store = RUN * work.variant.wave_size // FRAGMENT
        columns = [work.wave_column + lane_column + j * columns_per_store for j in range(len(acc[0]))]
        terms = [self.column_terms(column) for column in columns]
        offsets = [work.out.offset(0, column * size) for column in columns]
        for i, row in enumerate(work.stored_rows()):
            row_terms = self.row_terms(row_scales[i]) if row_scales else []
            for j, run in enumerate(acc[i]):
                for part, piece in enumerate(self.outputs(run, row_terms, terms[j])):
                    buffer.store(offsets[j] + row * work.out.stride + 16 * part, piece)
