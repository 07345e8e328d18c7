"""The gfx1250 kernel.

A wave's outputs are four quadrants, taken in the order top left, top right, bottom left, bottom right. Each quadrant
frees or has yet to need one half of one operand, and reads that half from LDS while it multiplies. So every register
is reloaded in place, and one barrier for each K tile says both that a stage is free and that the next is full.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.expr import rocdl

from ..device.epilogue import Epilogue, as_mx_scale, column_table_bytes
from ..device.memory import lds_load, lds_store
from ..device.tracing import Value, keep_order, least, loop, mapped, share
from ..device.work import Work
from ..variants import CHUNK, FRAGMENT, RUN, SLICE, Variant, is_mx
from . import tdm, wmma
from .pipeline import Pipeline, stage_bytes
from .wmma import Bundle, Reader

_OPERAND_REGISTERS = 256
_WORKGROUP_BARRIER = -1
_CACHE_LINE = 128

_Half = dict[tuple[int, int], Bundle]  # by slice within a step, and by bundle


def hints(variant: Variant) -> dict[str, Any]:
    """In expert mode the compiler places the waits for register hazards, in place of the hardware's broader ones.

    It assumes the later stepping's timing of WMMAs.
    """
    return {"llvm_options": {"amdgpu-expert-scheduling-mode": not variant.first_stepping}}


def _staged_pitch(variant: Variant) -> int:
    """The bytes of LDS for a row of a wave's outputs; 0 if it is short enough to be stored from registers."""
    width = variant.config.wave_n * variant.epilogue.out.itemsize
    return width + CHUNK if width >= _CACHE_LINE else 0


def _tables_address(variant: Variant) -> int:
    config = variant.config
    return max(config.buffers * stage_bytes(variant), config.waves * config.wave_m * _staged_pitch(variant))


def lds_bytes(variant: Variant) -> int:
    row_scales = 4 * variant.config.m if variant.config.row_scales == "tdm" else 0
    return _tables_address(variant) + column_table_bytes(variant) + row_scales


class _Place(NamedTuple):
    """A stage and the lane's addresses in it. They change once for each tile, as reads must wait for that addition."""

    stage: Value
    a: list[Value]
    w: list[Value]


class _State(NamedTuple):
    acc: list[list[list[Value]]]  # by fragment of A and bundle of W
    place: _Place
    top: _Half
    left: _Half


class _MainLoop:
    def __init__(self, work: Work, pipeline: Pipeline, exponents: Sequence[Value]) -> None:
        self.variant, self.config, self.pipeline = work.variant, work.variant.config, pipeline
        self.a = Reader(work, "a", work.wave_row, self.config.wave_m, exponents)
        self.w = Reader(work, "w", work.wave_column, self.config.wave_n)
        # A step is as many slices as the registers hold, so that small tiles wait for LDS less often.
        registers = sum(reader.bundles * reader.bundle_registers for reader in (self.a, self.w))
        self.slices = self.config.k // SLICE
        self.step = min(self.slices, 1 << max((_OPERAND_REGISTERS // registers).bit_length() - 1, 0))

    def reads(self, reader: Reader, side: int, at: list[Value], first: int) -> tuple[_Half, list[Callable[[], None]]]:
        """The reads of one half of an operand for the step at slice `first`, and what they will fill."""
        half: _Half = {}

        def read(k_slice: int, bundle: int) -> None:
            half[k_slice, bundle] = reader.read(at, first + k_slice, bundle)

        return half, [partial(read, *key) for key in product(range(self.step), share(range(reader.bundles), side, 2))]

    def quadrant(self, acc: list[list[list[Value]]], a: _Half, w: _Half, between: Sequence[Callable[[], None]]) -> None:
        """`between` is done after the first and the second quarter of the products.

        By then the registers that it overwrites are idle, and half of the products remain to cover its latency.
        """
        products = [
            (bundle * len(fragments) + index, j, self.w.fragments(j, w[k_slice, j]), fragment)
            for (k_slice, bundle), registers in a.items()
            for fragments in [self.a.fragments(bundle, registers)]
            for index, fragment in enumerate(fragments)
            for w_slice, j in w
            if w_slice == k_slice
        ]
        for part, (start, stop) in enumerate(((0, 1), (1, 2), (2, 4))):
            keep_order()
            for i, j, columns, rows in products[len(products) * start // 4 : len(products) * stop // 4]:
                acc[i][j] = wmma.multiply(self.variant, columns, rows, acc[i][j])
                keep_order()
            for action in share(between, part, 2):
                action()

    def start(self) -> _State:
        a, w = self.a.first_addresses, self.w.first_addresses
        (top, top_reads), (left, left_reads) = self.reads(self.a, 0, a, 0), self.reads(self.w, 0, w, 0)
        for read in top_reads + left_reads:
            read()
        zeros = [[wmma.zeros(self.variant)] * self.w.bundles] * (self.config.wave_m // FRAGMENT)
        return _State(zeros, _Place(fx.Uint32(0), a, w), top, left)

    def multiply_tile(self, turn: Value, state: _State) -> _State:
        acc, place, top, left = state
        for first in range(0, self.slices, self.step):
            right, reads = self.reads(self.w, 1, place.w, first)
            rocdl.s_wait_dscnt(0)  # one wait, where the compiler would put one before each new fragment
            self.quadrant(acc, top, left, reads)
            bottom, reads = self.reads(self.a, 1, place.a, first)
            rocdl.s_wait_dscnt(0)
            self.quadrant(acc, top, right, reads)
            rocdl.s_wait_dscnt(0)
            following = (first + self.step) % self.slices
            refill = []
            if following == 0:
                refill, place = [partial(self.refill, turn, place.stage)], self.leave(place)
            top, reads = self.reads(self.a, 0, place.a, following)
            self.quadrant(acc, bottom, left, [*refill, *reads])
            left, reads = self.reads(self.w, 0, place.w, following)
            self.quadrant(acc, bottom, right, reads)
        return _State(acc, place, top, left)

    def leave(self, place: _Place) -> _Place:
        """Once the wave's reads of its stage have finished, say so, and that its part of the next has arrived."""
        tdm.wait(self.config.buffers - 2)
        rocdl.s_barrier_signal(_WORKGROUP_BARRIER)
        distance = self.pipeline.to_next(place.stage)
        moved: _Place = mapped(lambda address: address + distance, place)
        return moved

    def refill(self, turn: Value, stage: Value) -> None:
        rocdl.s_barrier_wait(_WORKGROUP_BARRIER)
        self.pipeline.request(turn + self.config.buffers, stage)


def _request_row_scales(work: Work, address: int) -> None:
    rows = work.variant.config.m // work.variant.config.waves
    first = work.wave * rows
    tdm.Transfer.of(work.a_scale.below(first), address + 4 * first, rows, 4).load()


def _store_through_lds(work: Work, epilogue: Epilogue, runs: list[list[Value]], row_scales: Sequence[Value]) -> None:
    """A store from registers would cover 32 bytes of a row at a time; the data mover writes whole cache lines."""
    config, size, pitch = work.variant.config, work.variant.epilogue.out.itemsize, _staged_pitch(work.variant)
    lane_column, staged = work.lane_group * RUN, work.wave * (config.wave_m * pitch)
    terms = [epilogue.column_terms(work.wave_column + lane_column + j * FRAGMENT) for j in range(len(runs[0]))]
    out = work.out.below(work.wave_row).beyond(work.wave_column * size)
    lane = staged + work.lane_row * pitch + lane_column * size
    fx.barrier()  # the outputs take the pipeline's place
    for i, row in enumerate(runs):
        row_terms = epilogue.row_terms(row_scales[i]) if row_scales else []
        for j, run in enumerate(row):
            for part, piece in enumerate(epilogue.outputs(run, row_terms, terms[j])):
                lds_store(lane, FRAGMENT * (i * pitch + j * size) + part * CHUNK, piece)
        rocdl.s_wait_dscnt(0)
        # A store cannot skip padding, so the padding is made part of the box and left outside the tensor.
        transfer = tdm.Transfer.of(out.below(i * FRAGMENT), staged + i * FRAGMENT * pitch, FRAGMENT, pitch)
        transfer._replace(width=least(out.width, pitch - CHUNK)).only_if(out.width > 0).store()
    tdm.wait(0)


def gemm(work: Work) -> None:
    variant, config = work.variant, work.variant.config
    epilogue, pipeline = Epilogue(work, _tables_address(variant)), Pipeline(work)
    row_scale_address = _tables_address(variant) + column_table_bytes(variant)
    row_scales = []
    if config.row_scales == "tdm":
        _request_row_scales(work, row_scale_address)
    else:
        row_scales = work.row_scales(work.rows())
    pipeline.fill()
    keep_order()
    epilogue.write_tables()
    tdm.wait(config.buffers - 1)
    fx.barrier()

    exponents = [as_mx_scale(scale) * 0x01010101 for scale in row_scales if is_mx(variant.w)]
    main = _MainLoop(work, pipeline, exponents)
    runs = list(map(wmma.runs, loop(work.tiles, 1, main.start(), main.multiply_tile).acc))
    tdm.wait(0)
    if config.row_scales == "tdm":
        row_scales = [lds_load(row_scale_address + 4 * row, 0, fx.Float32) for row in work.rows()]
    if _staged_pitch(variant):
        _store_through_lds(work, epilogue, runs, row_scales)
    else:
        epilogue.store(runs, row_scales, work.lane_group * RUN)
