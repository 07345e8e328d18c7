"""The Hopper back end: one kernel record for each family of formats. Importing it does not import Triton."""

from collections.abc import Sequence
from pathlib import Path

from narrowgemm.backend import Backend, GemmKernel, GemmProblem, Plan
from narrowgemm_triton.toolchain import triton_rejects

from .configs import Config
from .formats import FAMILIES, Family
from .heuristics import ranked
from .traits import Traits
from .weight_layouts import LAYOUTS

_MOST_ROWS = 1 << 30  # TMA coordinates are 32-bit
_LARGEST_K = 1 << 22  # the scheduler multiplies counts of blocks, tiles and iterations in 32 bits
_FEATURES = frozenset({"bias", "activation", "fast_accum", "batch_invariant"})  # that every family has


class HopperGemm(GemmKernel[Config]):
    backend = "gluon"

    def __init__(self, family: Family) -> None:
        self.family, self.name, self.rank = family, f"gluon.sm90.{family.name}", family.rank
        self.weight_layouts, self.features = (family.layout,), _FEATURES | family.features

    def traits(self, problem: GemmProblem) -> Traits:
        return self.family.traits(problem)

    def rejects(self, problem: GemmProblem) -> str | None:
        if problem.target.name != "sm90":
            return "it runs on sm90"
        if reason := self.family.rejects(problem) or self._rejects_size(problem) or triton_rejects("3.6.0"):
            return reason
        from narrowgemm_triton.triton_internals import untested

        return untested()

    def _rejects_size(self, problem: GemmProblem) -> str | None:
        rows = problem.batch * max(problem.m, problem.n)
        if rows > _MOST_ROWS or problem.k > _LARGEST_K or rows * min(problem.m, problem.n) > _MOST_ROWS << 9:
            return f"it takes up to {_MOST_ROWS} rows in a batch, and K up to {_LARGEST_K}"
        return None

    def configs(self, problem: GemmProblem) -> Sequence[Config]:
        return ranked(problem, self.traits(problem))

    def accumulator(self, problem: GemmProblem, config: Config) -> str:
        return self.family.accumulator(problem, config)

    def plan(self, problem: GemmProblem, config: Config) -> Plan:
        from .plan import plan

        return plan(problem, self.traits(problem), config)


BACKEND = Backend(tuple(map(HopperGemm, FAMILIES)), LAYOUTS, (Path(__file__).with_name("tuned.csv"),))
