"""How a config divides a problem, for the planner and the cost model alike."""

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div

from .variants import RUN, Config

# A tile's offsets are 31 bits, and it has at most 256 rows; a reduction's workgroup has 512 columns.
STRIDE_LIMIT = 1 << 22


def output_tiles(problem: GemmProblem, config: Config) -> int:
    return problem.batch * ceil_div(problem.m, config.m) * ceil_div(problem.n, config.n)


def split_of(k: int, config: Config) -> tuple[int, int]:
    """The number of splits, none of them empty, and the tiles of K in each but perhaps the last."""
    tiles = ceil_div(k, config.k)
    each = ceil_div(tiles, config.splits)
    return ceil_div(tiles, each), each


def stores_directly(problem: GemmProblem) -> bool:
    """Whether the output takes 16-byte stores. If not, the reduction writes it."""
    out = problem.out
    row_stride = out.strides[1] * out.dtype.itemsize
    return out.rows_aligned and problem.n % RUN == 0 and problem.n * out.dtype.itemsize <= row_stride < STRIDE_LIMIT


def partial_pitch(n: int) -> int:
    """The bytes in one split's row of float32 partial sums."""
    return 4 * RUN * ceil_div(n, RUN)
