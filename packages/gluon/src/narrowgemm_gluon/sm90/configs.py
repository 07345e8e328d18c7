"""The two kernels' configs. Tuned tables know a config by its `str`."""

from dataclasses import dataclass

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div
from narrowgemm_reference import Gate

from .traits import K_TILE, WARPGROUP_ROWS, Traits

_SM_REGISTERS = 1 << 16


def _count(problem: GemmProblem, rows: int, columns: int, swapped: bool) -> int:
    tokens, features = (rows, columns) if swapped else (columns, rows)
    across = problem.m if problem.scheduler.slots else problem.batch * ceil_div(problem.m, tokens)
    return across * ceil_div(problem.n, features)


@dataclass(frozen=True)
class DecodeTile:
    """64 rows by `columns`. Each of the pipeline's `stages` holds one iteration, which is `k_tiles` K tiles."""

    columns: int
    k_tiles: int
    stages: int
    swapped: bool = False

    @property
    def tokens(self) -> int:
        return WARPGROUP_ROWS if self.swapped else self.columns

    def eighths(self, problem: GemmProblem, traits: Traits) -> int | None:
        """How many eighths of a tile's tokens are loaded, or None for all.

        TMA is slow to fill rows past M. Loading fewer takes a branch, which costs 3%.
        """
        if problem.scheduler.slots:
            return None
        needed = ceil_div(8 * problem.m, self.columns)
        return max(4, needed) if needed < 8 and self.columns * traits.b_bytes >= 64 and not self.swapped else None

    def count(self, problem: GemmProblem) -> int:
        return _count(problem, WARPGROUP_ROWS, self.columns, self.swapped)

    def iterations(self, problem: GemmProblem) -> int:
        return ceil_div(problem.k, self.k_tiles * K_TILE)


@dataclass(frozen=True)
class Decode:
    """`splits` blocks share each tile's K. They reduce through the workspace or, if `clustered`, shared memory.

    With `pdl`, a block prefetches `prefetched` K tiles of the weight before the preceding kernel has ended.
    """

    tile: DecodeTile
    splits: int = 1
    prefetched: int = 0
    pdl: bool = True
    clustered: bool = False

    def workspace_bytes(self, problem: GemmProblem) -> int:
        """Each block's partial, and a semaphore for each tile."""
        if self.splits == 1 or self.clustered:
            return 0
        return self.tile.count(problem) * (self.splits * 4 * WARPGROUP_ROWS * self.tile.columns + 8)

    def __str__(self) -> str:
        tile = f"{self.tile.columns}x{self.tile.k_tiles}x{self.tile.stages}"
        return f"decode {tile} splits={self.splits}" + " clustered" * self.clustered + " serial" * (not self.pdl)


@dataclass(frozen=True)
class PrefillTile:
    """128 rows by `columns`. `loop` names one of `kernels.mainloops`, whose iterations take `k_tiles` K tiles.

    Each of the pipeline's `stages` holds one K tile. A warpgroup's output goes out through `staging_buffers` of
    `staged_columns` columns. With no buffers, threads store that many columns at a time. With `token_scales`,
    the producer copies the tokens' scales into shared memory.
    """

    columns: int
    loop: str
    k_tiles: int
    stages: int
    staging_buffers: int
    staged_columns: int = 64
    swapped: bool = False
    blocks_per_sm: int = 1
    token_scales: bool = False

    @property
    def token_scale_bytes(self) -> int:
        return self.token_scales * (self.stages + 2) * 4 * self.columns

    @property
    def tokens(self) -> int:
        return 2 * WARPGROUP_ROWS if self.swapped else self.columns

    def count(self, problem: GemmProblem) -> int:
        return _count(problem, 2 * WARPGROUP_ROWS, self.columns, self.swapped)

    def pairs_up(self, problem: GemmProblem) -> bool:
        """Whether a matrix has an even number of tiles down it, as multicast needs."""
        return ceil_div(problem.m if self.swapped else problem.n, 2 * WARPGROUP_ROWS) % 2 == 0

    def iterations(self, problem: GemmProblem) -> int:
        return ceil_div(problem.k, self.k_tiles * K_TILE)


@dataclass(frozen=True)
class Prefill:
    """`blocks` persistent blocks, which share out the first `split` tiles along K.

    With `multicast` they work in pairs, on tiles that share their columns.
    """

    tile: PrefillTile
    blocks: int
    split: int = 0
    pdl: bool = True
    multicast: bool = False

    @property
    def cluster(self) -> int:
        return 2 if self.multicast else 1

    def workspace_bytes(self, problem: GemmProblem) -> int:
        """Two partials and two semaphores for each block."""
        return (self.split > 0) * 2 * self.blocks * (4 * 2 * WARPGROUP_ROWS * self.tile.columns + 8)

    def __str__(self) -> str:
        tile = f"{self.tile.columns} {self.tile.loop}"
        options = " multicast" * self.multicast + " serial" * (not self.pdl)
        return f"prefill {tile} blocks={self.blocks} split={self.split}{options}"


Config = Decode | Prefill


@dataclass(frozen=True)
class PrefillVariant:
    """All that the prefill kernel is compiled for, beside its traits.

    The output is `staged` for TMA, or else stored by threads. A `grouped` kernel walks offsets, or counts if it is
    `masked`, and if it `guesses` it reads them early to prefetch weights. The producer `copies` if any of its loads
    is a cp.async, as they are if it `sends_token_scales` for the epilogue. With `factor_traits`, a consumer loads what
    else the epilogue needs before the main loop, as those traits ask.
    """

    tile: PrefillTile
    cluster: int
    gate: Gate | None
    staged: bool
    grouped: bool
    masked: bool
    guesses: bool
    zero_rest: bool
    producer_warps: int
    copies: bool
    sends_token_scales: bool
    factor_traits: Traits | None

    @property
    def producer_registers(self) -> int:
        """One that finds tiles and gathers tokens needs more than one that only drives TMA."""
        if not self.grouped and not self.copies:
            return 24
        return 48 if self.tile.blocks_per_sm == 2 else 40 if self.tile.columns == 256 else 56

    @property
    def launch_registers(self) -> int:
        """Each thread's, before the roles trade them. The producer counts as a warpgroup, whatever its size."""
        return _SM_REGISTERS // (3 * 128 * self.tile.blocks_per_sm) // 8 * 8

    @property
    def consumer_registers(self) -> int:
        return (3 * self.launch_registers - self.producer_registers) // 16 * 8
