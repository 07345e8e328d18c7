"""A model of a tiled GEMM's time on AMD GPUs, by which the back ends rank their configs.

Its constants are fitted to the times that AITER publishes for its own row-scaled fp8 kernels, so it assumes main loops
as good as those. Its results are modelled, never measured. docs/amd-gluon.md has the method and the error.
"""

from typing import NamedTuple

from narrowgemm_formats import ceil_div

from .operands import Operand
from .problems import GemmProblem

_MOST_RESIDENT = 4
_CU_ACCUMULATORS = 256 * 256  # the outputs that one CU's registers hold beside their operands


class Rates(NamedTuple):
    """Times are in microseconds, and rates per microsecond. All rates but `memory` are those of one CU."""

    launch: float
    operations: float  # of 8-bit operands; 4-bit ones double it, and 16-bit ones halve it
    fetch: float  # bytes of operands
    store: float  # bytes of output
    memory: float  # bytes that the whole GPU moves
    k_tile: float  # the latency of a trip through the main loop, which workgroups that share a CU hide
    exposed: float  # where two activities overlap, the share of the shorter that adds to the longer


RATES = {
    "gfx950": Rates(launch=2.55, operations=17.6e6, fetch=230e3, store=23.2e3, memory=8e6, k_tile=0.319, exposed=0.639),
    "gfx1250": Rates(launch=2.8, operations=33.9e6, fetch=196e3, store=24.3e3, memory=19.6e6, k_tile=0.02, exposed=0.5),
}


class Tiling(NamedTuple):
    """A workgroup's outputs and K tile, the parts into which K is split, and the workgroups that a CU's LDS holds."""

    m: int
    n: int
    k: int
    splits: int = 1
    resident: int = _MOST_RESIDENT


class Work(NamedTuple):
    """`matrices` products of `m` by `n` by `k`. The sizes are bytes to an element."""

    matrices: int
    m: int
    n: int
    k: int
    a_size: float = 1
    w_size: float = 1
    out_size: float = 2
    compute_units: int = 256

    @staticmethod
    def of(problem: GemmProblem) -> "Work":
        """Where the rows of each matrix are known only on the device, it takes them to be typical."""
        scheduler, matrices, m = problem.scheduler, problem.batch, problem.m
        if scheduler.slots:
            matrices, m = problem.m, 1
        elif scheduler.offsets:
            experts = problem.w.data.shape[0]
            m = scheduler.typical_rows or ceil_div(problem.m, experts)
            matrices = min(experts, ceil_div(problem.m, m))
        elif scheduler.counts:
            m = scheduler.typical_rows or m
        out_size = problem.out.dtype.itemsize / (2 if problem.epilogue.gate else 1)
        sizes = _element_bytes(problem.a), _element_bytes(problem.w), out_size
        return Work(matrices, m, problem.n, problem.k, *sizes, problem.target.compute_units)

    def tiles(self, m: int, n: int) -> int:
        return self.matrices * ceil_div(self.m, m) * ceil_div(self.n, n)


def _element_bytes(operand: Operand) -> float:
    return 1 / operand.format.per_byte if operand.format else operand.data.dtype.itemsize


def microseconds(rates: Rates, work: Work, tiling: Tiling) -> float:
    """The busiest CU's workgroups, overlapped with the GPU's memory traffic. A split K adds a second launch."""

    def overlapped(first: float, second: float) -> float:
        return max(first, second) + rates.exposed * min(first, second)

    matrices, m, n, k, a_size, w_size, out_size, compute_units = work
    rows, columns, splits = min(tiling.m, m), min(tiling.n, n), tiling.splits
    stored_size = 4 if splits > 1 else out_size
    k_tiles = ceil_div(k, tiling.k * splits)
    multiply = 2 * tiling.m * tiling.n * tiling.k * k_tiles * max(a_size, w_size) / rates.operations
    fetch = min(k, k_tiles * tiling.k) * (rows * a_size + columns * w_size) / rates.fetch
    workgroup = overlapped(multiply, fetch) + rows * columns * stored_size / rates.store
    rounds = ceil_div(work.tiles(tiling.m, tiling.n) * splits, compute_units)
    resident = max(min(tiling.resident, _MOST_RESIDENT, _CU_ACCUMULATORS // (tiling.m * tiling.n)), 1)
    busiest = rounds * workgroup + ceil_div(rounds, resident) * k_tiles * rates.k_tile

    outputs = matrices * m * n
    traffic = matrices * k * (m * a_size + n * w_size) + outputs * splits * stored_size
    reduction = rates.launch + outputs * (4 * splits + out_size) / rates.memory if splits > 1 else 0
    return rates.launch + overlapped(busiest, traffic / rates.memory) + reduction
