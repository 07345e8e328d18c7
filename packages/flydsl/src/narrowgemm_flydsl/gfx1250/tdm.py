"""Transfers between a matrix and LDS by the tensor data mover, which one scalar instruction starts."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import flydsl.expr as fx
from flydsl.expr import rocdl

from ..device.memory import Matrix
from ..device.tracing import Value, branch, least, uniform

_TENSOR_KIND = 2 << 30
_NON_TEMPORAL = 1  # TH_LOAD_NT


class Transfer(NamedTuple):
    """A box of `box_rows` by `box_width` bytes, of which `rows` by `width` exist in global memory.

    A load fills the other rows with zeros, and a store leaves out whatever does not exist. A load must not rely on
    `width`: there are reports that it limits the data but not the addresses.
    """

    address: Value
    stride: Value
    rows: Value
    width: Value
    lds: Value
    box_rows: Value
    box_width: Value
    padding: Value

    @staticmethod
    def of(matrix: Matrix, lds: Value, rows: int, width: int, pad: int = 0) -> "Transfer":
        """The matrix's first `rows` by `width` bytes. Each row is followed in LDS by `pad` bytes."""
        padding = 1 << 20 | (width.bit_length() - 4) << 22 | (pad // 4 - 1) << 25 if pad else 0
        rest = map(fx.Uint32, (width, lds, rows, width, padding))
        return Transfer(matrix.address, matrix.stride, uniform(least(matrix.rows, rows)), *rest)

    @staticmethod
    def chosen(index: Value, transfers: Sequence["Transfer"]) -> "Transfer":
        choice = transfers[0]
        for number, transfer in enumerate(transfers[1:], start=1):
            choice = Transfer(*map((index == number).select, transfer, choice))
        return choice

    def only_if(self, wanted: Value) -> "Transfer":
        """Otherwise one row of zeros, which costs no traffic and keeps the count of transfers in flight the same."""
        return self._replace(rows=wanted.select(self.rows, 0), box_rows=wanted.select(self.box_rows, 1))

    def _descriptor(self) -> list[Value]:
        place = [1, self.lds, self.address, self.address >> 32 | _TENSOR_KIND]
        box = [self.padding, self.width << 16, self.rows << 16, self.box_width << 16, self.box_rows, self.stride, 0, 0]
        groups = (place, box, [0] * 4, [0] * 4, [0] * 8)
        return [fx.Vector.from_elements([fx.Uint32(word) for word in group]) for group in groups]

    def load(self, non_temporal: Value = None) -> None:
        """The cache policy is part of the instruction, so a choice at run time takes a branch."""
        load = partial(rocdl.tensor_load_to_lds, *self._descriptor())
        if non_temporal is None:
            load()
        else:
            branch(non_temporal, partial(load, _NON_TEMPORAL), load)

    def store(self) -> None:
        rocdl.tensor_store_from_lds(*self._descriptor())


def wait(in_flight: int) -> None:
    """Until at most this many of the wave's transfers are unfinished. They finish in order."""
    rocdl.s_wait_tensorcnt(in_flight)
