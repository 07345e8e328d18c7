"""The gfx950 kernel.

Waves lie side by side along N. Each streams its own weights into registers, and all share a pipeline of activations
and scales in LDS. The loop is unrolled over the pipeline's stages, so no register moves and no LDS address changes.
The last K tile is taken first, so that only the prologue has masks.

A narrow tile leaves room for several such partitions of waves, each with its own pipeline and its own run of K. They
add their accumulators through LDS, which fills the GPU as split-K would but needs no second launch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.expr import rocdl

from ..device.epilogue import Epilogue, as_mx_scale, column_table_bytes
from ..device.matrix import ELEMENT_CODES, Fragment
from ..device.tracing import Value, keep_order, loop, share
from ..device.work import Work
from ..flydsl_internals import ir, llvm
from ..variants import FRAGMENT, SLICE, Variant
from .loads import Activations, Position, Scales, ScaleWords, Weights, pipeline_bytes
from .partitions import added, exchange_bytes

_READ_AHEAD = 2  # fragments of A between an LDS read and its use


def hints(variant: Variant) -> dict[str, Any]:
    """Accumulators then live in the accumulation registers, and leave all 256 ordinary ones to the operands."""
    return {"llvm_options": {"amdgpu-mfma-vgpr-form": False}}


def _tables_address(variant: Variant) -> int:
    return max(variant.config.waves_k * pipeline_bytes(variant), exchange_bytes(variant.config))


def lds_bytes(variant: Variant) -> int:
    return _tables_address(variant) + column_table_bytes(variant)


class _State(NamedTuple):
    """`weights` has the tiles that have been asked for. `a` and `scales` have been read from the first of them."""

    acc: list[list[Value]]
    weights: list[list[Value]]
    a: list[Value]
    scales: ScaleWords


def _scaled(data: Value, scales: Sequence[Value], k_slice: int, fragment: int) -> Fragment:
    return Fragment(data, scales[fragment // 2], 2 * k_slice + fragment % 2)


def _as_scale_words(row_scales: Sequence[Value]) -> list[Value]:
    """The exponents of float scales, four fragments to a register."""
    shifted = [as_mx_scale(scale) << 8 * (i % 4) for i, scale in enumerate(row_scales)]
    return [sum(shifted[first : first + 4]) for first in range(0, len(shifted), 4)]


def _mfma(variant: Variant, w: Fragment, a: Fragment, acc: Value) -> Value:
    codes = ELEMENT_CODES[variant.w.element], ELEMENT_CODES[variant.a.element]
    operands = [w.data, a.data, acc, *codes, w.select, w.scale, a.select, a.scale]
    return fx.Vector(rocdl.mfma_scale_f32_16x16x128_f8f6f4(acc.type, operands))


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

    def fetch(self, position: Position, stage: int, weights: list[Value]) -> list[Callable[[], None]]:
        """The instructions that fetch a tile. They complete in order, so they are in order of need."""
        copies = [*self.scales.copies(position, stage), *self.a.copies(position, stage)]
        return [*copies, rocdl.asyncmark, *self.w.loads(position, weights)]

    def wait_for_next_tile(self) -> None:
        """Past the barrier every wave has also read the last of the current tile, whose stage is then free.

        A partition of one wave shares nothing, and needs no barrier.
        """
        rocdl.wait_asyncmark(self.config.buffers - 2)
        if self.config.partition_waves > 1:
            fx.barrier()
        else:
            keep_order()

    def start(self, epilogue: Epilogue) -> _State:
        row_scales = self.work.row_scales(self.work.rows())
        last = self.work.first_tile + self.work.tiles - 1
        first = Position(last, self.work.tiles > 0 if self.config.waves_k > 1 else None, last=True)
        weights: list[list[Value]] = [[] for _ in range(self.config.buffers - 1)]
        for turn, tile in enumerate(weights):
            for instruction in self.fetch(self.position(turn) if turn else first, turn, tile):
                instruction()
            keep_order()
        epilogue.write_tables()
        self.exponents = _as_scale_words(row_scales)
        self.wait_for_next_tile()
        scales = self.scales.inside_k(self.scales.gathered(self.scales.read(0)), last)
        zeros = [[fx.Vector.filled(4, 0.0, fx.Float32)] * self.across] * self.down
        return _State(zeros, weights, [self.a.read(0, *step) for step in self.steps[:_READ_AHEAD]], scales)

    def rows(self, data: Value, scales: ScaleWords, k_slice: int, fragment: int) -> Fragment:
        if self.exponents:
            return Fragment(data, self.exponents[fragment // 4], fragment % 4)
        return _scaled(data, scales.a, k_slice, fragment)

    def multiply_tile(self, turn: Value, stage: int, state: _State) -> _State:
        """During its first slice, the stage and the registers of the tile before are refilled."""
        buffers, steps = self.config.buffers, self.steps
        w, weights = state.weights[0], [*state.weights[1:], []]
        a, acc = list(state.a), [list(row) for row in state.acc]
        refill = self.fetch(self.position(turn + buffers - 1), (stage - 1) % buffers, weights[-1])
        for index, (k_slice, i) in enumerate(steps):
            wraps, ahead = divmod(index + _READ_AHEAD, len(steps))
            if wraps and not ahead:
                self.wait_for_next_tile()
                next_scales = self.scales.read((stage + 1) % buffers)
            a.append(self.a.read((stage + wraps) % buffers, *steps[ahead]))
            keep_order()
            rows = self.rows(a.pop(0), state.scales, k_slice, i)
            for j in range(self.across):
                columns = _scaled(w[k_slice * self.across + j], state.scales.w, k_slice, j)
                acc[i][j] = _mfma(self.variant, columns, rows, acc[i][j])
                for instruction in share(refill, index * self.across + j, self.down * self.across):
                    instruction()
                    keep_order()
            keep_order()
        return _State(acc, weights, a, self.scales.gathered(next_scales))

    def multiply_pipeline(self, turn: Value, state: _State) -> _State:
        for stage in range(self.config.buffers):
            state = self.multiply_tile(turn + stage, stage, state)
        return state


def _run_of_eight(left: Value, right: Value) -> Value:
    """A lane holds four columns of each of two fragments. It trades with the lane 16 away for eight of one."""
    pair, word = ir.Type.parse("!llvm.struct<(i32, i32)>"), fx.Int32.ir_type
    operands = zip(left.bitcast(fx.Int32), right.bitcast(fx.Int32), strict=True)
    swaps = [rocdl.permlane16_swap(pair, x.ir_value(), y.ir_value(), False, False) for x, y in operands]
    words = [fx.Int32(llvm.extractvalue(word, swap, [side])) for side in (0, 1) for swap in swaps]
    return fx.Vector.from_elements(words).bitcast(fx.Float32)


def gemm(work: Work) -> None:
    config, epilogue = work.variant.config, Epilogue(work, _tables_address(work.variant))
    main = _MainLoop(work)
    acc = loop(work.most_tiles, config.buffers, main.start(epilogue), main.multiply_pipeline).acc
    row_scales = work.row_scales(work.stored_rows())  # again, so that they hold no registers during the loop
    rocdl.wait_asyncmark(0)  # copies past the last tile must land before the LDS has another use
    acc = added(work, acc) if config.waves_k > 1 else acc
    runs = [list(map(_run_of_eight, row[0::2], row[1::2])) for row in acc]
    epilogue.store(runs, row_scales, work.lane_group % 2 * FRAGMENT + work.lane_group // 2 * 8)
