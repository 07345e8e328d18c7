"""The pipeline for few tokens, which is bound by reading the weight: many small blocks, split along K."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from . import handoff
from .compat import barrier, reinterpret, tma_load
from .epilogue import finish, load_factors, store_direct
from .mxfp4_expand import STEP, STRIP, expand, load_packed, prefetch, sum_layout, unswizzled
from .overlap import await_predecessor, release_successor


@gluon.jit
def _fetch(
    descriptors: gl.tuple, ring: gl.tuple, stage: gl.tensor, corner: gl.tuple, step: gl.tensor, wanted: gl.tensor
) -> None:
    x, words, offsets = descriptors
    m0, strip = corner
    full = ring[3].index(stage)
    mbarrier.expect(full, x.block_type.nbytes + words.block_type.nbytes + offsets.block_type.nbytes, wanted)
    tma_load(words, [strip, 4 * step, 0], full, ring[1].index(stage), wanted)
    tma_load(offsets, [strip, step, 0], full, ring[2].index(stage), wanted)
    tma_load(x, [m0, step * STEP], full, ring[0].index(stage), wanted)


@gluon.jit
def _add_parts(parts: gl.tensor, count: gl.tensor, like: gl.tensor) -> gl.tensor:
    """As many loads are in flight together as 64 registers hold."""
    SIZE: gl.constexpr = like.shape[0] * like.shape[1]
    TOGETHER: gl.constexpr = min(8, max(1, 64 * 32 * gl.num_warps() // SIZE))
    total = gl.zeros_like(like)
    for first in range(0, count, TOGETHER):
        loaded = ()
        for i in gl.static_range(TOGETHER):
            loaded += (handoff.restore(parts + (first + i) * SIZE, like, first + i < count),)
        for i in gl.static_range(TOGETHER):
            total += loaded[i]
    return total


@gluon.jit(do_not_specialize=["M", "N", "steps", "ahead", "early"])
def fp8_mxfp4_decode(
    x: tma.tensor_descriptor, words: tma.tensor_descriptor, offsets: tma.tensor_descriptor,
    w_data: gl.tensor, w_scale: gl.tensor, x_scale: gl.tensor, x_scale_stride: gl.tensor,
    bias: gl.tensor, bias_stride: gl.tensor, ACTIVATION: gl.constexpr,
    out: gl.tensor, out_row_stride: gl.tensor, out_column_stride: gl.tensor,
    parts: gl.tensor, counters: gl.tensor, M: gl.tensor, N: gl.tensor, steps: gl.tensor,
    ahead: gl.tensor, early: gl.tensor, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """A stage is at most 512 of K, and its short sum is added in float32. The grid is (tiles, splits)."""
    TOKENS: gl.constexpr = x.block_shape[0]
    STRIPS: gl.constexpr = offsets.block_shape[0]
    STEPS: gl.constexpr = offsets.block_shape[1]
    tile, part, splits = gl.program_id(0), gl.program_id(1), gl.num_programs(1)
    down, stages = gl.cdiv(M, TOKENS), gl.cdiv(steps, STEPS)
    m0, strip = tile % down * TOKENS, tile // down * STRIPS
    first = stages * part // splits
    count = stages * (part + 1) // splits - first
    prefetch((w_data, w_scale, steps, N), strip, first * STEPS, gl.minimum(ahead, count * STEPS), STRIPS)

    xs = gl.allocate_shared_memory(x.dtype, [STAGES, TOKENS, STEPS * STEP], x.layout)
    ws = gl.allocate_shared_memory(words.dtype, [STAGES, STRIPS, 4 * STEPS, 256], words.layout)
    ss = gl.allocate_shared_memory(offsets.dtype, [STAGES, STRIPS, STEPS, STRIP], offsets.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), count=1)
    descriptors, ring = (x, words, offsets), (xs, ws, ss, full)
    await_predecessor()
    if early != 0:
        release_successor()
    for i in gl.static_range(STAGES):
        _fetch(descriptors, ring, i, (m0, strip), (first + i) * STEPS, i < count)

    total = gl.zeros([STRIPS * STRIP, TOKENS], gl.float32, sum_layout(TOKENS, gl.num_warps()))
    sources = (x_scale, x_scale_stride, w_scale, steps, bias_stride)
    factors = load_factors(total, m0, strip * STRIP, sources, bias, M, N)
    seen = gl.to_tensor(0).to(gl.int64)
    if splits > 1:
        seen = handoff.glance(counters + tile)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for i in range(count):
        mbarrier.wait(full.index(stage), phase)
        packed = load_packed(
            reinterpret(ws.index(stage), [STRIPS, STEPS, STRIP, 16], unswizzled(4)),
            reinterpret(ss.index(stage), [STRIPS, STEPS, STRIP], unswizzled(3)),
        )
        tokens = xs.index(stage).permute([1, 0])
        short = hopper.warpgroup_mma(expand(packed, None, TOKENS), tokens, gl.zeros_like(total), use_acc=False)
        barrier()
        _fetch(descriptors, ring, stage, (m0, strip), (first + i + STAGES) * STEPS, i + STAGES < count)
        total += short
        phase ^= (stage == STAGES - 1).to(gl.int32)
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)
    release_successor()

    finishes = splits == 1
    if splits > 1:
        SIZE: gl.constexpr = STRIPS * STRIP * TOKENS
        parts += tile.to(gl.int64) * splits * SIZE
        handoff.mark(counters + tile, seen)
        handoff.save(parts + part * SIZE, total)
        finishes = handoff.arrives_last(counters + tile, splits)
        if finishes:
            total = _add_parts(parts, splits, total)
            handoff.wipe(counters + tile)
    if finishes:
        y = finish(total, factors, ACTIVATION)
        store_direct((out, out_row_stride, out_column_stride), y, m0, strip * STRIP, M, N)
