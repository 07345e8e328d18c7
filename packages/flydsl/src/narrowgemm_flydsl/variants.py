"""Everything that a kernel is compiled for. No size or stride is among it."""

from dataclasses import dataclass
from typing import Literal

import torch

from narrowgemm_formats import Format

FRAGMENT = 16  # rows in an operand of a matrix instruction, and in a tile of preshuffled weights
SLICE = 128  # elements of K in a matrix instruction
SCALE_ROWS = 32  # rows in a tile of preshuffled MX scales
MX_BLOCK = 32  # elements of K under one MX scale
CHUNK = 16  # bytes in the widest load
RUN = 8  # neighbouring outputs that a lane stores at once
HELPER_THREADS = 128  # in a workgroup of the launches before and after a GEMM
REDUCTION_COLUMNS = 4  # outputs for each thread of a reduction
WAVE_SIZE = {"gfx950": 64, "gfx1250": 32}
LDS_BYTES = {"gfx950": 160 << 10, "gfx1250": 320 << 10}


def is_mx(format: Format) -> bool:
    return format.scale == "e8m0"


@dataclass(frozen=True)
class Pair:
    """The formats of the two operands, on an architecture."""

    target: str
    a: Format
    w: Format

    @property
    def a_layout(self) -> str:
        return f"aiter_{self.target}_scales" if is_mx(self.a) else "plain"

    @property
    def w_layout(self) -> str:
        return f"aiter_{self.target}" if is_mx(self.w) else "aiter_16x16"


@dataclass(frozen=True)
class Config:
    """`waves_m` x `waves_n` waves make `m` x `n` outputs, `k` elements of K at a time.

    `buffers` K tiles are held or in flight. K is shared among at most `splits` workgroups, and within each among
    `waves_k` partitions of those waves (gfx950 only). `row_scales` is the path of A's float scales, if it has any.
    """

    m: int
    n: int
    k: int
    waves_m: int
    waves_n: int
    buffers: int
    splits: int = 1
    row_scales: Literal["registers", "tdm"] = "registers"
    waves_k: int = 1

    def __str__(self) -> str:
        waves = f"{self.waves_m}x{self.waves_n}" + f"x{self.waves_k}" * (self.waves_k > 1)
        rest = f"buffers={self.buffers} splits={self.splits}{' tdm' * (self.row_scales == 'tdm')}"
        return f"{self.m}x{self.n}x{self.k} waves={waves} {rest}"

    @property
    def partition_waves(self) -> int:
        return self.waves_m * self.waves_n

    @property
    def waves(self) -> int:
        return self.partition_waves * self.waves_k

    @property
    def wave_m(self) -> int:
        return self.m // self.waves_m

    @property
    def wave_n(self) -> int:
        return self.n // self.waves_n


@dataclass(frozen=True)
class EpilogueTraits:
    """What becomes of the accumulators: a bias of this type, an activation, and one rounding."""

    out: torch.dtype = torch.float32
    bias: torch.dtype | None = None
    activation: str | None = None


@dataclass(frozen=True)
class Variant(Pair):
    """One GEMM kernel."""

    config: Config
    epilogue: EpilogueTraits
    ragged: bool = False  # K is not a whole number of tiles, where that takes other code
    plain_scales: bool = False  # A's MX scales are not shuffled
    streams_weights: bool = False  # no weight is read twice, so their loads are non-temporal
    first_stepping: bool = False  # of gfx1250

    @property
    def wave_size(self) -> int:
        return WAVE_SIZE[self.target]

    @property
    def threads(self) -> int:
        return self.config.waves * self.wave_size
