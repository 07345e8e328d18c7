"""The two pipelines' configs."""

from dataclasses import dataclass

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div

from .modes import Mode
from .strips import STEP, STRIP


def _count(problem: GemmProblem, rows: int, columns: int, swapped: bool) -> int:
    tokens, features = (rows, columns) if swapped else (columns, rows)
    return problem.batch * ceil_div(problem.m, tokens) * ceil_div(problem.n, features)


@dataclass(frozen=True)
class DecodeTile:
    """64 rows by `columns`, with `stages` stages of `steps` steps of K in flight."""

    columns: int
    steps: int
    stages: int
    swapped: bool = False

    @property
    def tokens(self) -> int:
        return STRIP if self.swapped else self.columns

    def eighths(self, problem: GemmProblem, mode: Mode) -> int | None:
        """How much of the tokens is loaded, or None for all. It spares TMA slow lines past M, at 3% for a branch."""
        needed = ceil_div(8 * problem.m, self.columns)
        return max(4, needed) if needed < 8 and self.columns * mode.right_bytes >= 64 and not self.swapped else None

    def count(self, problem: GemmProblem) -> int:
        return _count(problem, STRIP, self.columns, self.swapped)

    def groups(self, problem: GemmProblem) -> int:
        return ceil_div(problem.k, self.steps * STEP)


@dataclass(frozen=True)
class Decode:
    """Each tile is summed in `splits` parts, which meet in scratch or, if `clustered`, in shared memory.

    Before the preceding kernel ends, a block prefetches `ahead` steps.
    """

    tile: DecodeTile
    splits: int = 1
    ahead: int = 0
    overlap: bool = True
    clustered: bool = False

    def handoff_bytes(self, problem: GemmProblem) -> int:
        """Each part's sums, and a counter for each tile."""
        handed_over = self.splits > 1 and not self.clustered
        return handed_over * self.tile.count(problem) * (self.splits * 4 * STRIP * self.tile.columns + 8)

    def __str__(self) -> str:
        tile = f"{self.tile.columns}x{self.tile.steps}x{self.tile.stages}"
        return f"decode {tile} splits={self.splits}" + " clustered" * self.clustered + " serial" * (not self.overlap)


@dataclass(frozen=True)
class PrefillTile:
    """128 rows by `columns`, with K in groups of `steps` steps.

    `loop` is "direct", "promoted" or "turns" from `prefill_loops`, or "stepwise" or "leapfrog" from `scaled_loops`.
    A warpgroup's output passes through `buffers` of `staged` columns.
    """

    columns: int
    loop: str
    steps: int
    stages: int
    buffers: int
    staged: int = 64
    swapped: bool = False

    @property
    def fills(self) -> int:
        """How often a warpgroup fills a buffer for one tile."""
        return ceil_div(self.columns, self.staged)

    @property
    def tokens(self) -> int:
        return 2 * STRIP if self.swapped else self.columns

    def count(self, problem: GemmProblem) -> int:
        return _count(problem, 2 * STRIP, self.columns, self.swapped)

    def groups(self, problem: GemmProblem) -> int:
        return ceil_div(problem.k, self.steps * STEP)


@dataclass(frozen=True)
class Prefill:
    """`blocks` persistent blocks, which share out the first `split` tiles along K."""

    tile: PrefillTile
    blocks: int
    split: int = 0
    overlap: bool = True

    def handoff_bytes(self, problem: GemmProblem) -> int:
        """Two tiles' sums and two counters for each block."""
        return (self.split > 0) * 2 * self.blocks * (4 * 2 * STRIP * self.tile.columns + 8)

    def __str__(self) -> str:
        tile = f"{self.tile.columns} {self.tile.loop}"
        return f"prefill {tile} blocks={self.blocks} split={self.split}" + " serial" * (not self.overlap)


Config = Decode | Prefill
