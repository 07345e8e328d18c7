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
    """A workgroup of `waves_m` x `waves_n` waves makes `m` x `n` outputs, `k` elements of K at a time.

    `buffers` tiles of K are held or in flight. K is shared among at most `splits` workgroups. `row_scales` is the
    path of A's float scales, if it has any.
    """

    m: int
    n: int
    k: int
    waves_m: int
    waves_n: int
    buffers: int
    splits: int = 1
    row_scales: Literal["registers", "tdm"] = "registers"

    def __str__(self) -> str:
        tile, waves = f"{self.m}x{self.n}x{self.k}", f"{self.waves_m}x{self.waves_n}"
        return f"{tile} waves={waves} buffers={self.buffers} splits={self.splits}{' tdm' * (self.row_scales == 'tdm')}"

    @property
    def waves(self) -> int:
        return self.waves_m * self.waves_n

    @property
    def wave_m(self) -> int:
        return self.m // self.waves_m

    @property
    def wave_n(self) -> int:
        return self.n // self.waves_n


@dataclass(frozen=True)
class Ending:
    """What becomes of the sums: a bias of this type, an activation, and one rounding."""

    out: torch.dtype = torch.float32
    bias: torch.dtype | None = None
    activation: str | None = None


@dataclass(frozen=True)
class Variant(Pair):
    """One GEMM kernel. `ragged` says that K is not a whole number of tiles, where that takes other code."""

    config: Config
    ending: Ending
    ragged: bool = False

    @property
    def wave_size(self) -> int:
        return WAVE_SIZE[self.target]

    @property
    def threads(self) -> int:
        return self.config.waves * self.wave_size
