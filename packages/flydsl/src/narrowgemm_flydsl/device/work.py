"""A launch's arguments, and the share of the problem that they give one workgroup and one lane."""

from dataclasses import replace
from typing import NamedTuple

import flydsl.expr as fx

from narrowgemm_formats import ceil_div

from ..variants import FRAGMENT, MX_BLOCK, RUN, SCALE_ROWS, Variant, is_mx
from .memory import Matrix
from .tracing import Value, excess, least, struct, uniform

_XCDS = 8  # workgroups are dealt to them in turn
_SWIZZLE_GROUP = 4  # rows of tiles that are walked together, so that an XCD's 32 CUs share 4 tiles of A and 8 of W


@struct
class Strides:
    """In bytes. A row of preshuffled data is a whole row of its tiles; a row of a vector is one entry."""

    batch: fx.Uint64
    row: fx.Uint32


@struct
class Shape:
    """`split_tiles` K tiles go to each split, whose outputs lie `split_stride` bytes apart."""

    m: fx.Uint32
    n: fx.Uint32
    k: fx.Uint32
    split_tiles: fx.Uint32
    split_stride: fx.Uint64
    a: Strides
    a_scale: Strides
    w: Strides
    w_scale: Strides
    bias: Strides
    out: Strides


class Addresses(NamedTuple):
    a: Value
    a_scale: Value
    w: Value
    w_scale: Value
    bias: Value
    out: Value


def _tile(index: Value, down: Value, across: Value) -> tuple[Value, Value]:
    """Gives each XCD one run of the tiles, so that the operands which they share stay in its cache."""
    run, (turn, xcd) = down * across // _XCDS, divmod(index, _XCDS)
    index = (turn < run).select(xcd * run + turn, index)
    group, within = divmod(index, across * _SWIZZLE_GROUP)
    rows = least(down - group * _SWIZZLE_GROUP, _SWIZZLE_GROUP)
    column = uniform(within // rows)
    return group * _SWIZZLE_GROUP + within - column * rows, column


class Work:
    """Each matrix starts at the workgroup's first row and column, and ends where its tensor does.

    The grid is (output tiles, splits, batch). The wave's partition has `tiles` K tiles, from `first_tile`, and none of
    the workgroup's has more than `most_tiles`. `wave` counts within the partition, and `thread` within the workgroup.
    """

    def __init__(self, variant: Variant, addresses: Addresses, shape: Shape) -> None:
        self.variant, config = variant, variant.config
        self.thread = fx.Uint32(fx.thread_idx.x)
        self.wave = uniform(self.thread // variant.wave_size)
        self.partition = fx.Uint32(0)
        if config.waves_k > 1:
            self.partition, self.wave = divmod(self.wave, config.partition_waves)
        self.lane = self.thread % variant.wave_size
        self.lane_group, self.lane_row = divmod(self.lane, FRAGMENT)
        self.wave_row = self.wave // config.waves_n * config.wave_m if config.waves_m > 1 else fx.Uint32(0)
        self.wave_column = self.wave % config.waves_n * config.wave_n

        index, split, batch = map(fx.Uint32, fx.block_idx)
        m, n, self.k = shape.m, shape.n, shape.k
        down, across = _tile(index, ceil_div(m, config.m), ceil_div(n, config.n))
        row, column = down * config.m, across * config.n
        self.first_tile = split * shape.split_tiles
        self.tiles = self.most_tiles = least(ceil_div(self.k, config.k) - self.first_tile, shape.split_tiles)
        if config.waves_k > 1:
            self.most_tiles = ceil_div(self.tiles, config.waves_k)
            self.first_tile += self.partition * self.most_tiles
            self.tiles = least(excess(self.tiles, self.partition * self.most_tiles), self.most_tiles)

        def matrix(name: str, rows: Value, first: Value, width: Value = None) -> Matrix:
            strides = getattr(shape, name)
            address = getattr(addresses, name) + fx.Uint64(batch) * strides.batch
            return Matrix(address, rows, strides.row if width is None else fx.Uint32(width), strides.row).below(first)

        def scales(name: str, preshuffled: bool, rows: Value, first: Value) -> Matrix:
            if preshuffled:
                return matrix(name, ceil_div(rows, SCALE_ROWS), first // SCALE_ROWS)
            return matrix(name, rows, first, 4)

        self.a = matrix("a", m, row, self.k // variant.a.per_byte)
        self.w = matrix("w", ceil_div(n, FRAGMENT), column // FRAGMENT)
        if variant.plain_scales:
            self.a_scale = matrix("a_scale", m, row, self.k // MX_BLOCK)
        else:
            self.a_scale = scales("a_scale", is_mx(variant.a), m, row)
        self.w_scale = scales("w_scale", is_mx(variant.w), n, column)
        bias, size = variant.epilogue.bias, variant.epilogue.out.itemsize
        self.bias = None if bias is None else matrix("bias", n, column, bias.itemsize)
        addresses = addresses._replace(out=addresses.out + fx.Uint64(split) * shape.split_stride)
        self.out = matrix("out", m, row, ceil_div(n, RUN) * (RUN * size)).beyond(column * size)
        if config.m % (FRAGMENT * config.waves_k):  # some of `stored_rows` are past the tile
            self.out = replace(self.out, rows=least(self.out.rows, config.m))

    def row_scales(self, rows: list[Value]) -> list[Value]:
        """Loads A's float scale for each of `rows`, if it has such scales."""
        return [] if is_mx(self.variant.a) else [self.a_scale.entry(row, fx.Float32) for row in rows]

    def rows(self) -> list[Value]:
        """The lane's row of the tile in each of its wave's fragments."""
        return [self.wave_row + self.lane_row + first for first in range(0, self.variant.config.wave_m, FRAGMENT)]

    def stored_rows(self) -> list[Value]:
        """Those that it stores: the partitions take the fragments in turn."""
        return [row + self.partition * FRAGMENT for row in self.rows()[:: self.variant.config.waves_k]]
