"""The pipeline for many tokens, which is bound by wgmma: a persistent TMA warp feeding two warpgroups."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from . import handoff
from .compat import tma_load
from .epilogue import STAGED_TOKENS, finish, halves, load_factors, store_direct, store_staged
from .mxfp4_expand import STEP, STRIP, prefetch, row_factor_addresses, sum_layout
from .overlap import await_predecessor, release_successor
from .prefill_loops import CHAIN_STEPS, advance, chain, fetch, in_turn, promote
from .stream_k import job_count, locate, sharers

_POLLS = gl.constexpr(16)  # about ten microseconds
_PREFETCHED_STEPS = gl.constexpr(8)


@gluon.jit
def _produce(descriptors: gl.tuple, ring: gl.tuple, work: gl.tuple, TILE: gl.constexpr) -> None:
    x, x_tail, words, offsets = descriptors
    at = (gl.to_tensor(0), gl.to_tensor(1))
    for job in range(job_count(work)):
        _, m0, n0, begin, end = locate(job, work, TILE.tokens)
        for step in range(begin * TILE.group_steps, end * TILE.group_steps):
            stage, full = at[0], ring[4].index(at[0])
            mbarrier.wait(ring[5].index(stage), at[1])
            mbarrier.expect(full, TILE.tokens * STEP + words.block_type.nbytes + offsets.block_type.nbytes)
            tma_load(words, [n0 // STRIP, 4 * step, 0], full, ring[2].index(stage))
            tma_load(offsets, [n0 // STRIP, step, 0], full, ring[3].index(stage))
            tma_load(x, [m0, step * STEP], full, ring[0].index(stage))
            if TILE.tokens == 192:
                tma_load(x_tail, [m0 + 128, step * STEP], full, ring[1].index(stage))
            at = advance(at, 1, ring)


@gluon.jit
def _sum_groups(ring: gl.tuple, at: gl.tuple, groups: gl.tensor, GROUP: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    WIDTH: gl.constexpr = 128 if TILE.promote else TILE.tokens
    zero = (gl.zeros([STRIP, WIDTH], gl.float32, sum_layout(WIDTH, 4)),)
    if TILE.tokens > WIDTH:
        zero += (gl.zeros([STRIP, TILE.tokens - WIDTH], gl.float32, sum_layout(TILE.tokens - WIDTH, 4)),)
    total = zero
    if TILE.group_steps == 2:
        for _ in range(groups):
            total = in_turn(ring, at, total, GROUP)
            at = advance(at, 2, ring)
    else:
        packed = fetch(ring, at, GROUP)
        for left in range(groups, 0, -1):
            if TILE.promote:
                packed, short = chain(ring, at, packed, zero, left > 1, GROUP, True)
                total = [promote(total[i], short[i]) for i in ((0, 1) if len(zero) == 2 else (0,))]
            else:
                packed, total = chain(ring, at, packed, total, left > 1, GROUP, False)
            at = advance(at, CHAIN_STEPS, ring)
    return at, total


@gluon.jit
def _add_saved(source: gl.tensor, total: gl.tuple) -> gl.tuple:
    added = ()
    for i in gl.static_range(len(total)):
        added += (total[i] + handoff.restore(source + i * STRIP * total[0].shape[1], total[i]),)
    return added


@gluon.jit
def _join_parts(
    total: gl.tuple, scratch: gl.tuple, first: gl.tensor, last: gl.tensor, GROUP: gl.constexpr, TOKENS: gl.constexpr
) -> gl.tuple:
    """Whether this block finishes a split tile, and if so its whole sum, added from the last part down.

    A block has at most one tile's final part and one earlier part, so it needs two slots.
    """
    SLOT: gl.constexpr = 2 * STRIP * TOKENS
    block, parts, counter = gl.program_id(0), scratch[0] + GROUP * STRIP * TOKENS, scratch[1] + 2 * last + GROUP
    finishes, source = gl.to_tensor(False), last - 1
    if block == last:
        finishes = handoff.others_arrive_soon(counter, last - first + 1, _POLLS)
    if not finishes:
        seen = handoff.glance(counter)
        for i in gl.static_range(len(total)):
            handoff.save(parts + (2 * block + (block == last)) * SLOT + i * STRIP * total[0].shape[1], total[i])
        handoff.mark(counter, seen)
        finishes, source = handoff.arrives_last(counter, last - first + 1), last
        total = [gl.zeros_like(panel) for panel in total]
    if finishes:
        for other in range(source, first - 1, -1):
            total = _add_saved(parts + (2 * other + (other == last)) * SLOT, total)
        handoff.wipe(counter)
    return finishes, total


@gluon.jit
def _emit(
    total: gl.tensor,
    m0: gl.tensor,
    n0: gl.tensor,
    work: gl.tuple,
    sources: gl.tuple,
    bias: gl.tensor,
    out: gl.tuple,
    TILE: gl.constexpr,
    ACTIVATION: gl.constexpr,
    TURN: gl.constexpr,
) -> None:
    if total.shape[1] > STAGED_TOKENS:
        left, right = halves(total)
        _emit(left, m0, n0, work, sources, bias, out, TILE, ACTIVATION, TURN)
        _emit(right, m0, n0, work, sources, bias, out, TILE, ACTIVATION, TURN + left.shape[1] // STAGED_TOKENS)
    else:
        m0 += TURN * STAGED_TOKENS
        y = finish(total, load_factors(total, m0, n0, sources, bias, work[0], work[1]), ACTIVATION)
        if len(out) == 2:
            store_staged(out[0], out[1], y, m0, n0, TURN)
        else:
            store_direct(out, y, m0, n0, work[0], work[1])


@gluon.jit
def _prefetch_factors(
    m0: gl.tensor, n0: gl.tensor, work: gl.tuple, sources: gl.tuple, bias: gl.tensor, TOKENS: gl.constexpr
) -> None:
    """Into the L1 now, so that the epilogue does not wait on memory while wgmma idles."""
    x_scale, x_scale_stride, w_scale, steps, bias_stride = sources
    lane = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    m, n = gl.minimum(m0 + lane * 8 % TOKENS, work[0] - 1), gl.minimum(n0 + lane * 8 % STRIP, work[1] - 1)
    addresses = gl.where(lane < 64, x_scale + m.to(gl.int64) * x_scale_stride, row_factor_addresses(w_scale, steps, n))
    if bias is not None:
        addresses = gl.where(lane < 96, addresses, (bias + n.to(gl.int64) * bias_stride).to(x_scale.dtype))
    gl.inline_asm_elementwise("prefetch.global.L1 [$1]; // $0", "=r,l", [addresses], gl.int32, False, 1)


@gluon.jit
def _consume(
    ring: gl.tuple, work: gl.tuple, scratch: gl.tuple, sources: gl.tuple, bias: gl.tensor, out: gl.tuple,
    TILE: gl.constexpr, ACTIVATION: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    at = (gl.to_tensor(0), gl.to_tensor(0))
    for job in range(job_count(work)):
        tile, m0, n0, begin, end = locate(job, work, TILE.tokens)
        n0 += GROUP * STRIP
        _prefetch_factors(m0, n0, work, sources, bias, TILE.tokens)
        at, total = _sum_groups(ring, at, end - begin, GROUP, TILE)
        finishes = end - begin == work[2]
        if not finishes:
            first, last = sharers(tile, work)
            finishes, total = _join_parts(total, scratch, first, last, GROUP, TILE.tokens)
        if finishes:
            for i in gl.static_range(len(total)):
                _emit(
                    total[i], m0, n0, work, sources, bias, out, TILE, ACTIVATION, i * total[0].shape[1] // STAGED_TOKENS
                )
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["M", "N", "steps", "split"])
def fp8_mxfp4_prefill(
    x: tma.tensor_descriptor, words: tma.tensor_descriptor, offsets: tma.tensor_descriptor,
    w_data: gl.tensor, w_scale: gl.tensor, x_scale: gl.tensor, x_scale_stride: gl.tensor,
    bias: gl.tensor, bias_stride: gl.tensor, ACTIVATION: gl.constexpr,
    out: gl.tensor, out_row_stride: gl.tensor, out_column_stride: gl.tensor,
    parts: gl.tensor, counters: gl.tensor, M: gl.tensor, N: gl.tensor, steps: gl.tensor,
    split: gl.tensor, x_tail: tma.tensor_descriptor, TILE: gl.constexpr,
) -> None:  # fmt: skip
    """`out` is a TMA descriptor and its strides are None, unless TMA cannot address it."""
    STAGES: gl.constexpr = TILE.stages
    work = (M, N, gl.cdiv(steps, TILE.group_steps), split, gl.cdiv(M, TILE.tokens) * gl.cdiv(N, 2 * STRIP))
    _, _, n0, begin, _ = locate(0, work, TILE.tokens)
    prefetch((w_data, w_scale, steps, N), n0 // STRIP, begin * TILE.group_steps, _PREFETCHED_STEPS, 2)

    xs = gl.allocate_shared_memory(x.dtype, [STAGES, x.block_shape[0], STEP], x.layout)
    if x_tail is None:
        descriptors, tails = (x, x, words, offsets), xs
    else:
        descriptors = (x, x_tail, words, offsets)
        tails = gl.allocate_shared_memory(x.dtype, [STAGES, x_tail.block_shape[0], STEP], x.layout)
    ws = gl.allocate_shared_memory(words.dtype, [STAGES, 2, 4, 256], words.layout)
    ss = gl.allocate_shared_memory(offsets.dtype, [STAGES, 2, 1, STRIP], offsets.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    outs = ()
    for _ in gl.static_range(2):
        if out_row_stride is None:
            outs += ((out, gl.allocate_shared_memory(out.dtype, [TILE.buffers, STAGED_TOKENS, STRIP], out.layout)),)
        else:
            outs += ((out, gl.to_tensor(out_row_stride), gl.to_tensor(out_column_stride)),)
    ring, scratch = (xs, tails, ws, ss, full, empty), (parts, counters)
    sources = (x_scale, x_scale_stride, w_scale, steps, bias_stride)
    await_predecessor()
    release_successor()
    gl.warp_specialize(
        [
            (_consume, (ring, work, scratch, sources, bias, outs[0], TILE, ACTIVATION, gl.constexpr(0))),
            (_consume, (ring, work, scratch, sources, bias, outs[1], TILE, ACTIVATION, gl.constexpr(1))),
            (_produce, (descriptors, ring, work, TILE)),
        ],
        [4, 1],
        [240, 24],
    )
