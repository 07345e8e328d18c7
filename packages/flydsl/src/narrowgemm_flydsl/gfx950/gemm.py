"""The gfx950 kernel.

Waves lie side by side along N. Each streams its own weights and scales into a ring of registers, and all share a ring
of activations in LDS. The loop is unrolled over the ring, so no register moves and every LDS address is a constant.
The last tile of K is taken first, so that only the prologue has masks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import flydsl.expr as fx
from flydsl._mlir import ir
from flydsl._mlir.dialects import llvm
from flydsl.expr import rocdl

from ..parts.epilogue import Epilogue, as_mx_scale, column_table_bytes
from ..parts.matrix import ELEMENT_CODES, Fragment
from ..parts.tracing import Value, keep_order, loop, share
from ..parts.work import Work
from ..variants import FRAGMENT, SLICE, Variant, is_mx
from . import loads
from .loads import Position

# Sums then live in the accumulation registers, and leave all 256 ordinary ones to the operands.
HINTS: dict[str, object] = {"llvm_options": {"amdgpu-mfma-vgpr-form": False}}
_READ_AHEAD = 2  # fragments of A between an LDS read and its use


def _ring_bytes(variant: Variant) -> int:
    config = variant.config
    return config.buffers * config.m * config.k // variant.a.per_byte


def lds_bytes(variant: Variant) -> int:
    return _ring_bytes(variant) + column_table_bytes(variant)


class _Registers(NamedTuple):
    """What a wave loads for itself from one tile of K."""

    a_scales: list[Value]
    w_scales: list[Value]
    w: list[Value]


class _State(NamedTuple):
    sums: list[list[Value]]
    tiles: list[_Registers]
    a: list[Value]


def _scaled(data: Value, scales: Sequence[Value], k_slice: int, fragment: int) -> Fragment:
    return Fragment(data, scales[fragment // 2], 2 * k_slice + fragment % 2)


def _mfma(variant: Variant, w: Fragment, a: Fragment, sums: Value) -> Value:
    codes = ELEMENT_CODES[variant.w.element], ELEMENT_CODES[variant.a.element]
    operands = [w.data, a.data, sums, *codes, w.select, w.scale, a.select, a.scale]
    return fx.Vector(rocdl.mfma_scale_f32_16x16x128_f8f6f4(sums.type, operands))


class _MainLoop:
    def __init__(self, work: Work, row_scales: Sequence[Value]) -> None:
        self.work, self.variant, self.config = work, work.variant, work.variant.config
        self.down, self.across = self.config.m // FRAGMENT, self.config.wave_n // FRAGMENT
        self.steps = [(k_slice, i) for k_slice in range(self.config.k // SLICE) for i in range(self.down)]
        self.a, self.w = loads.Activations(work), loads.weights(work)
        self.a_scales = loads.scales(work, work.a_scale, work.wave_row, 0 if row_scales else self.config.m)
        self.w_scales = loads.scales(work, work.w_scale, work.wave_column, self.config.wave_n)
        self.row_scales = row_scales

    def position(self, turn: Value) -> Position:
        """The tile to take after `turn` others, for a turn after the first."""
        wanted = turn < self.work.tiles
        return Position(wanted.select(self.work.first_tile + turn - 1, 0), wanted)

    def fetch(self, position: Position, slot: int) -> tuple[_Registers, list[Callable[[], None]]]:
        """The instructions that fetch a tile, in order of need as they complete in order, and what they will fill."""
        registers = _Registers([], [], [])

        def into(values: list[Value], sources: Sequence[Callable[[], Value]]) -> list[Callable[[], None]]:
            return [partial(lambda load: values.append(load()), source) for source in sources]

        return registers, [
            *self.a.copies(position, slot),
            rocdl.asyncmark,
            *into(registers.a_scales, self.a_scales.loads(position)),
            *into(registers.w_scales, self.w_scales.loads(position)),
            *into(registers.w, self.w.loads(position, count=4)),
        ]

    def wait_for_next_tile(self) -> None:
        """Past the barrier every wave has also read the last of the current tile, whose slot is then free."""
        rocdl.wait_asyncmark(self.config.buffers - 2)
        fx.barrier()

    def start(self, epilogue: Epilogue) -> _State:
        last = self.work.first_tile + self.work.tiles - 1
        tiles = []
        for turn in range(self.config.buffers - 1):
            registers, instructions = self.fetch(self.position(turn) if turn else Position(last, last=True), turn)
            for instruction in instructions:
                instruction()
            keep_order()
            tiles.append(registers)
        epilogue.write_tables()
        inside = loads.scales_inside_k(self.work, last)
        for words in (tiles[0].a_scales, tiles[0].w_scales):
            words[:] = [word & inside for word in words]
        self.wait_for_next_tile()
        zeros = [[fx.Vector.filled(4, 0.0, fx.Float32)] * self.across] * self.down
        return _State(zeros, tiles, [self.a.read(0, *step) for step in self.steps[:_READ_AHEAD]])

    def rows(self, data: Value, tile: _Registers, k_slice: int, fragment: int) -> Fragment:
        if self.row_scales:
            return Fragment(data, as_mx_scale(self.row_scales[fragment]))
        return _scaled(data, tile.a_scales, k_slice, fragment)

    def multiply_tile(self, turn: Value, slot: int, state: _State) -> _State:
        """Meanwhile the slot and the registers of the tile before are refilled."""
        buffers, steps = self.config.buffers, self.steps
        (tile, *later), a, sums = state.tiles, list(state.a), [list(row) for row in state.sums]
        refilled, instructions = self.fetch(self.position(turn + buffers - 1), (slot - 1) % buffers)
        for index, (k_slice, i) in enumerate(steps):
            wraps, ahead = divmod(index + _READ_AHEAD, len(steps))
            if wraps and not ahead:
                self.wait_for_next_tile()
            a.append(self.a.read((slot + wraps) % buffers, *steps[ahead]))
            keep_order()
            rows = self.rows(a.pop(0), tile, k_slice, i)
            for j in range(self.across):
                columns = _scaled(tile.w[k_slice * self.across + j], tile.w_scales, k_slice, j)
                sums[i][j] = _mfma(self.variant, columns, rows, sums[i][j])
                for instruction in share(instructions, index * self.across + j, self.down * self.across):
                    instruction()
                    keep_order()
            keep_order()
        return _State(sums, [*later, refilled], a)

    def multiply_ring(self, turn: Value, state: _State) -> _State:
        for slot in range(self.config.buffers):
            state = self.multiply_tile(turn + slot, slot, state)
        return state


def _run_of_eight(left: Value, right: Value) -> Value:
    """A lane holds four columns of each of two fragments. It trades with the lane 16 away for eight of one."""
    pair, word = ir.Type.parse("!llvm.struct<(i32, i32)>"), fx.Int32.ir_type
    operands = zip(left.bitcast(fx.Int32), right.bitcast(fx.Int32), strict=True)
    swaps = [rocdl.permlane16_swap(pair, x.ir_value(), y.ir_value(), False, False) for x, y in operands]
    words = [fx.Int32(llvm.extractvalue(word, swap, [side])) for side in (0, 1) for swap in swaps]
    return fx.Vector.from_elements(words).bitcast(fx.Float32)


def gemm(work: Work) -> None:
    epilogue = Epilogue(work, _ring_bytes(work.variant))
    row_scales = [] if is_mx(work.variant.a) else [work.a_scale.entry(row, fx.Float32) for row in work.rows()]
    main = _MainLoop(work, row_scales)
    sums = loop(work.tiles, work.variant.config.buffers, main.start(epilogue), main.multiply_ring).sums
    runs = [list(map(_run_of_eight, row[0::2], row[1::2])) for row in sums]
    rocdl.wait_asyncmark(0)  # copies past the last tile must land before the LDS passes to another workgroup
    epilogue.store(runs, row_scales, work.lane_group % 2 * FRAGMENT + work.lane_group // 2 * 8)
