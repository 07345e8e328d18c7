"""The two pipelines' configs."""

from dataclasses import dataclass

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div

from .mxfp4_layout import STEP, STRIP


@dataclass(frozen=True)
class Decode:
    """A block takes `strips` strips of weight rows by `tokens`, and one of `splits` parts of K.

    A stage is `steps` steps of K. Before the preceding kernel has ended, a block prefetches `ahead` steps.
    """

    tokens: int
    strips: int
    warps: int
    steps: int
    stages: int
    splits: int = 1
    ahead: int = 0
    early: bool = True
    overlap: bool = True

    def tiles(self, problem: GemmProblem) -> int:
        return ceil_div(problem.m, self.tokens) * ceil_div(problem.n, self.strips * STRIP)

    def groups(self, problem: GemmProblem) -> int:
        return ceil_div(problem.k, self.steps * STEP)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.steps * (self.tokens * STEP + self.strips * STRIP * (STEP // 2 + 4))


@dataclass(frozen=True)
class PrefillTile:
    """128 weight rows by `tokens`. With `promote`, each `group_steps` steps of K are added in float32.

    `buffers` of 64 tokens stage each warpgroup's output, and must divide the tile or be one.
    """

    tokens: int
    promote: bool
    group_steps: int
    stages: int
    buffers: int

    def tiles(self, problem: GemmProblem) -> int:
        return ceil_div(problem.m, self.tokens) * ceil_div(problem.n, 2 * STRIP)

    def groups(self, problem: GemmProblem) -> int:
        return ceil_div(problem.k, self.group_steps * STEP)


@dataclass(frozen=True)
class Prefill:
    """`blocks` persistent blocks, which share out the first `split` tiles along K."""

    tile: PrefillTile
    blocks: int
    split: int = 0
    overlap: bool = True


Config = Decode | Prefill
