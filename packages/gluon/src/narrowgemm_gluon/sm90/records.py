"""The Hopper back end: one kernel record for each family of formats. Importing it does not import Triton."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from narrowgemm.backend import Backend, GemmKernel, GemmProblem, Plan
from narrowgemm_triton.toolchain import triton_rejects

from . import gate_layouts, grouped, weight_layouts
from .configs import Config, Prefill
from .formats import FAMILIES, Family
from .heuristics import ranked, schedules
from .traits import SPAN, Traits

_MOST_ROWS = 1 << 30  # TMA coordinates are 32-bit
_LARGEST_K = 1 << 22  # the scheduler multiplies counts of blocks, tiles and iterations in 32 bits
_FEW_TOKENS = 128
_FEATURES = frozenset({"bias", "activation", "fast_accum", "batch_invariant"})  # that every family has
_EXPERT_FEATURES = frozenset({"gate", "offsets", "zero_rest", "gather", "counts", "slots"})


def _gates_columns(config: Config, problem: GemmProblem, traits: Traits) -> bool:
    """Whether a swapped tile can have the gate. In each span, the gate rows must share a scale, and so the up rows."""
    assert problem.epilogue.gate is not None
    whole_runs = problem.epilogue.gate.interleaved or problem.n % SPAN == 0 or not traits.rows.per_span
    return isinstance(config, Prefill) and config.tile.columns % SPAN == 0 and whole_runs


class HopperGemm(GemmKernel[Config]):
    backend = "gluon"
    target = "sm90"

    def __init__(self, family: Family) -> None:
        self.family, self.name, self.rank = family, f"gluon.sm90.{family.name}", family.rank
        self.weight_layouts, self.features = (family.layout,), _FEATURES | family.features
        if family.serves_experts:
            self.features |= _EXPERT_FEATURES

    def traits(self, problem: GemmProblem) -> Traits:
        return self.family.traits(self._in_family_layout(problem))

    def _in_family_layout(self, problem: GemmProblem) -> GemmProblem:
        """A gate's layout differs from the family's only in its order of rows, which `plan` takes from the gate."""
        return replace(problem, w=problem.w._replace(layout=self.family.layout)) if problem.epilogue.gate else problem

    def layouts_for(self, problem: GemmProblem) -> Mapping[str, Sequence[str]]:
        gate, layout = problem.epilogue.gate, self.family.layout
        return {"a": ("plain",), "w": (gate_layouts.gate_layout_name(layout, gate.interleaved) if gate else layout,)}

    def rejects(self, problem: GemmProblem) -> str | None:
        problem = self._in_family_layout(problem)
        if reason := self.family.rejects(problem) or self._rejects_size(problem) or self._rejects_groups(problem):
            return reason
        if reason := triton_rejects("3.6.0"):
            return reason
        from narrowgemm_triton.triton_internals import untested

        return untested()

    def _rejects_size(self, problem: GemmProblem) -> str | None:
        tokens = problem.m + 8 * problem.batch if problem.scheduler.grouped else problem.batch * problem.m
        rows = max(tokens, problem.batch * problem.n)
        if rows > _MOST_ROWS or problem.k > _LARGEST_K or tokens * problem.n > _MOST_ROWS << 9:
            return f"it takes up to {_MOST_ROWS} rows in a batch, and K up to {_LARGEST_K}"
        return None

    def _rejects_groups(self, problem: GemmProblem) -> str | None:
        scheduler = problem.scheduler
        if not scheduler.grouped:
            return None
        if self.traits(problem).columns.per_span:
            return "a group's tokens start anywhere, so they cannot share their scales in blocks"
        a = problem.a.data
        ragged = a.rows_aligned and a.shape[2] * a.dtype.itemsize % 16
        if scheduler.gather and (scheduler.gather.dtype.itemsize != 4 or a.strides[1] >= _MOST_ROWS or ragged):
            return f"it gathers 16 bytes at a time by int32 indices, from rows under {_MOST_ROWS} elements apart"
        return None

    def configs(self, problem: GemmProblem) -> Sequence[Config]:
        traits = self.traits(problem)
        routed = problem.scheduler.grouped or problem.scheduler.counts
        configs = grouped.ranked(problem, traits) if routed else ranked(problem, traits)
        if problem.epilogue.gate is None:
            return configs
        configs = [config for config in configs if not config.tile.swapped or _gates_columns(config, problem, traits)]
        if not routed and problem.m > _FEW_TOKENS and not any(isinstance(config, Prefill) for config in configs):
            widest = [tile for tile in grouped.persistent_tiles(traits) if not tile.swapped][-1]
            return [*schedules(widest, problem)[: 1 if problem.batch_invariant else None], *configs]
        return configs

    def accumulator(self, problem: GemmProblem, config: Config) -> str:
        return self.family.accumulator(self._in_family_layout(problem), config)

    def plan(self, problem: GemmProblem, config: Config) -> Plan:
        from .plan import plan

        return plan(self._in_family_layout(problem), self.traits(problem), config)


BACKEND = Backend(
    tuple(map(HopperGemm, FAMILIES)),
    (*weight_layouts.LAYOUTS, *gate_layouts.LAYOUTS),
    (Path(__file__).with_name("tuned.csv"),),
)
