"""From float32 sums of [weight rows, tokens] to the output: scales, bias, activation and stores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from narrowgemm_triton.epilogue import activate

from .compat import barrier, tma_store
from .mxfp4_expand import row_factor_addresses, sum_layout

STAGED_TOKENS = gl.constexpr(64)


@gluon.jit
def _indices(like: gl.tensor) -> gl.tuple:
    """Tokens and weight rows within the tile. Kept apart from its corner, they become immediate offsets."""
    tokens = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    return tokens, gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))


@gluon.jit
def load_factors(
    like: gl.tensor, m0: gl.tensor, n0: gl.tensor, sources: gl.tuple, bias: gl.tensor, M: gl.tensor, N: gl.tensor
) -> gl.tuple:
    """Token scales, row factors and biases for a tile. Those past an edge are junk, and are never stored."""
    x_scale, x_scale_stride, w_scale, steps, bias_stride = sources
    tokens, rows = _indices(like)
    n = gl.minimum(n0 + rows, N - 1)
    token_scales = x_scale + m0.to(gl.int64) * x_scale_stride + tokens.to(gl.int64) * x_scale_stride
    factors = (gl.load(token_scales, tokens < M - m0), gl.load(row_factor_addresses(w_scale, steps, n)))
    if bias is not None:
        factors += (gl.load(bias + n.to(gl.int64) * bias_stride),)
    return factors


@gluon.jit
def finish(total: gl.tensor, factors: gl.tuple, ACTIVATION: gl.constexpr) -> gl.tensor:
    """The row factor goes first: it is a power of two that cannot take a sum out of range."""
    y = total * factors[1][:, None]
    if len(factors) == 3:
        y = gl.fma(y, factors[0][None, :], factors[2].to(gl.float32)[:, None])
    else:
        y *= factors[0][None, :]
    return activate(y, ACTIVATION)


@gluon.jit
def store_direct(out: gl.tuple, y: gl.tensor, m0: gl.tensor, n0: gl.tensor, M: gl.tensor, N: gl.tensor) -> None:
    base, row_stride, column_stride = out
    tokens, rows = _indices(y)
    corner = base + m0.to(gl.int64) * row_stride + n0.to(gl.int64) * column_stride
    addresses = corner + tokens.to(gl.int64)[None, :] * row_stride + rows.to(gl.int64)[:, None] * column_stride
    gl.store(addresses, y.to(base.dtype.element_ty), (tokens < M - m0)[None, :] & (rows < N - n0)[:, None])


@gluon.jit
def halves(y: gl.tensor) -> gl.tuple:
    HALF: gl.constexpr = y.shape[1] // 2
    left, right = gl.split(y.reshape([y.shape[0], 2, HALF]).permute([0, 2, 1]))
    LAYOUT: gl.constexpr = sum_layout(HALF, gl.num_warps())
    return gl.convert_layout(left, LAYOUT, assert_trivial=True), gl.convert_layout(right, LAYOUT, assert_trivial=True)


@gluon.jit
def store_staged(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    y: gl.tensor,
    m0: gl.tensor,
    n0: gl.tensor,
    TURN: gl.constexpr,
) -> None:
    """Transpose 64 tokens through a buffer whose last store has finished; TMA clips them at the edges."""
    buffer = staging.index(TURN % staging.shape[0])
    tma.store_wait(staging.shape[0] - 1)
    barrier()
    buffer.store(y.to(out.dtype).permute([1, 0]))
    hopper.fence_async_shared()
    barrier()
    tma_store(out, [m0, n0], buffer)
