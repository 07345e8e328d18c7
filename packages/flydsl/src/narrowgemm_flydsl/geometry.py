"""How a config divides a problem, for the planner and the ranking of configs alike."""

from narrowgemm.backend import GemmProblem
from narrowgemm_formats import ceil_div

from .variants import CHUNK, MX_BLOCK, RUN, SLICE, Config

# A tile's offsets are 31 bits, and it has at most 256 rows; a reduction's workgroup has 512 columns.
STRIDE_LIMIT = 1 << 22
_DECODE_ROWS = 64
_MOST_PLAIN_SCALE_ROWS = 128  # taller tiles have no registers to spare, and hardly notice a small launch


def output_tiles(problem: GemmProblem, config: Config) -> int:
    return problem.batch * ceil_div(problem.m, config.m) * ceil_div(problem.n, config.n)


def split_of(k: int, config: Config) -> tuple[int, int]:
    """The number of splits, none of them empty, and the K tiles in each but perhaps the last."""
    tiles = ceil_div(k, config.k)
    each = ceil_div(tiles, config.splits)
    return ceil_div(tiles, each), each


def stores_directly(problem: GemmProblem) -> bool:
    """Whether the output takes 16-byte stores. If not, the reduction writes it."""
    out = problem.out
    row_stride = out.strides[1] * out.dtype.itemsize
    return out.rows_aligned and problem.n % RUN == 0 and problem.n * out.dtype.itemsize <= row_stride < STRIDE_LIMIT


def streams_weights(problem: GemmProblem, config: Config) -> bool:
    """Whether this is decode, where one workgroup reads each weight and caching it would only evict the activations."""
    return problem.m <= config.m <= _DECODE_ROWS and (problem.batch == 1 or problem.w.data.strides[0] != 0)


def reads_plain_scales(problem: GemmProblem, config: Config) -> bool:
    """Whether the kernel can load A's plain MX scales itself: by words on gfx950, and by chunks on gfx1250."""
    scale = problem.a.scale
    assert scale
    batch_stride, row_stride, column_stride = scale.strides
    if not scale.aligned or column_stride != 1 or row_stride < scale.shape[2] or config.m > _MOST_PLAIN_SCALE_ROWS:
        return False
    if problem.target.name == "gfx950":
        return problem.k % SLICE == 0 and batch_stride % 4 == row_stride % 4 == 0
    return scale.rows_aligned and problem.k % config.k == 0 and config.k % (CHUNK * MX_BLOCK) == 0


def partial_pitch(n: int) -> int:
    """The bytes in one split's row of float32 partials."""
    return 4 * RUN * ceil_div(n, RUN)
