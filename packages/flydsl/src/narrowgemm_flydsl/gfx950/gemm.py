"""The gfx950 kernel.

Waves lie side by side along N. Each streams its own weights into a ring of registers, and all share a ring of
activations and scales in LDS. The loop is unrolled over the rings, so no register moves and no LDS address changes.
The last tile of K is taken first, so that only the prologue has masks.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import flydsl.expr as fx
from flydsl._mlir import ir
from flydsl._mlir.dialects import llvm
from flydsl.expr import rocdl

from ..parts.epilogue import Epilogue, as_mx_scale, column_table_bytes
from ..parts.matrix import ELEMENT_CODES, Fragment
from ..parts.tracing import Value, keep_order, loop, share
from ..parts.work import Work
from ..variants import FRAGMENT, SLICE, Variant
from .loads import Activations, Position, Scales, ScaleWords, Weights, slot_bytes

# Sums then live in the accumulation registers, and leave all 256 ordinary ones to the operands.
HINTS = {"llvm_options": {"amdgpu-mfma-vgpr-form": False}}
_READ_AHEAD = 2  # fragments of A between an LDS read and its use


def _ring_bytes(variant: Variant) -> int:
    return variant.config.buffers * slot_bytes(variant)


def lds_bytes(variant: Variant) -> int:
    return _ring_bytes(variant) + column_table_bytes(variant)


class _State(NamedTuple):
    """`weights` has the tiles that have been asked for. `a` and `scales` have been read from the first of them."""

    sums: list[list[Value]]
    weights: list[list[Value]]
    a: list[Value]
    scales: ScaleWords


def _scaled(data: Value, scales: Sequence[Value], k_slice: int, fragment: int) -> Fragment:
    return Fragment(data, scales[fragment // 2], 2 * k_slice + fragment % 2)


def _as_scale_words(row_scales: Sequence[Value]) -> list[Value]:
    """The exponents of float scales, four fragments to a register."""
    shifted = [as_mx_scale(scale) << 8 * (i % 4) for i, scale in enumerate(row_scales)]
    return [sum(shifted[first : first + 4]) for first in range(0, len(shifted), 4)]


def _mfma(variant: Variant, w: Fragment, a: Fragment, sums: Value) -> Value:
    codes = ELEMENT_CODES[variant.w.element], ELEMENT_CODES[variant.a.element]
    operands = [w.data, a.data, sums, *codes, w.select, w.scale, a.select, a.scale]
    return fx.Vector(rocdl.mfma_scale_f32_16x16x128_f8f6f4(sums.type, operands))


class _MainLoop:
    def __init__(self, work: Work) -> None:
        self.work, self.variant, self.config = work, work.variant, work.variant.config
        self.down, self.across = self.config.m // FRAGMENT, self.config.wave_n // FRAGMENT
        self.steps = [(k_slice, i) for k_slice in range(self.config.k // SLICE) for i in range(self.down)]
        self.a, self.w, self.scales = Activations(work), Weights(work), Scales(work)
        self.exponents: list[Value] = []

    def position(self, turn: Value) -> Position:
        """The tile to take after `turn` others, for a turn after the first."""
        wanted = turn < self.work.tiles
        return Position(wanted.select(self.work.first_tile + turn - 1, 0), wanted)

    def fetch(self, position: Position, slot: int, weights: list[Value]) -> list[Callable[[], None]]:
        """The instructions that fetch a tile. They complete in order, so they are in order of need."""
        copies = [*self.scales.copies(position, slot), *self.a.copies(position, slot)]
        return [*copies, rocdl.asyncmark, *self.w.loads(position, weights)]

    def wait_for_next_tile(self) -> None:
        """Past the barrier every wave has also read the last of the current tile, whose slot is then free."""
        rocdl.wait_asyncmark(self.config.buffers - 2)
        fx.barrier()

    def start(self, epilogue: Epilogue) -> _State:
        row_scales = self.work.row_scales()
        last = self.work.first_tile + self.work.tiles - 1
        weights: list[list[Value]] = [[] for _ in range(self.config.buffers - 1)]
        for turn, tile in enumerate(weights):
            for instruction in self.fetch(self.position(turn) if turn else Position(last, last=True), turn, tile):
                instruction()
            keep_order()
        epilogue.write_tables()
        self.exponents = _as_scale_words(row_scales)
        self.wait_for_next_tile()
        scales = self.scales.inside_k(self.scales.read(0), last)
        zeros = [[fx.Vector.filled(4, 0.0, fx.Float32)] * self.across] * self.down
        return _State(zeros, weights, [self.a.read(0, *step) for step in self.steps[:_READ_AHEAD]], scales)

    def rows(self, data: Value, scales: ScaleWords, k_slice: int, fragment: int) -> Fragment:
        if self.exponents:
            return Fragment(data, self.exponents[fragment // 4], fragment % 4)
        return _scaled(data, scales.a, k_slice, fragment)

    def multiply_tile(self, turn: Value, slot: int, state: _State) -> _State:
        """During its first slice, the slot and the registers of the tile before are refilled."""
        buffers, steps = self.config.buffers, self.steps
        w, weights = state.weights[0], [*state.weights[1:], []]
        a, sums = list(state.a), [list(row) for row in state.sums]
        refill = self.fetch(self.position(turn + buffers - 1), (slot - 1) % buffers, weights[-1])
        for index, (k_slice, i) in enumerate(steps):
            wraps, ahead = divmod(index + _READ_AHEAD, len(steps))
            if wraps and not ahead:
                self.wait_for_next_tile()
                next_scales = self.scales.read((slot + 1) % buffers)
            a.append(self.a.read((slot + wraps) % buffers, *steps[ahead]))
            keep_order()
            rows = self.rows(a.pop(0), state.scales, k_slice, i)
            for j in range(self.across):
                columns = _scaled(w[k_slice * self.across + j], state.scales.w, k_slice, j)
                sums[i][j] = _mfma(self.variant, columns, rows, sums[i][j])
                for instruction in share(refill, index * self.across + j, self.down * self.across):
                    instruction()
                    keep_order()
            keep_order()
        return _State(sums, weights, a, next_scales)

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
    main = _MainLoop(work)
    sums = loop(work.tiles, work.variant.config.buffers, main.start(epilogue), main.multiply_ring).sums
    row_scales = work.row_scales()  # again, so that they hold no registers during the loop
    runs = [list(map(_run_of_eight, row[0::2], row[1::2])) for row in sums]
    rocdl.wait_asyncmark(0)  # copies past the last tile must land before the LDS passes to another workgroup
    epilogue.store(runs, row_scales, work.lane_group % 2 * FRAGMENT + work.lane_group // 2 * 8)
