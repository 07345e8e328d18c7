"""The prefill main loops of one warpgroup: 64 weight rows against a tile's tokens.

`ring` is (tokens, a further 64 tokens, words, offsets, full barriers, empty barriers), and `at` is a
(stage, phase) in it. A stage holds 128 of K. Sums are tuples of panels, as tensors are powers of two.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .compat import reinterpret
from .mxfp4_expand import STEP, STRIP, as_operand, expand, load_packed, unswizzled

CHAIN_STEPS = gl.constexpr(4)


@gluon.jit
def advance(at: gl.tuple, STEPS: gl.constexpr, ring: gl.tuple) -> gl.tuple:
    STAGES: gl.constexpr = ring[0].shape[0]
    if STEPS > 0:
        wraps = at[0] >= STAGES - STEPS
        at = gl.where(wraps, at[0] + (STEPS - STAGES), at[0] + STEPS), at[1] ^ wraps.to(gl.int32)
    return at


@gluon.jit
def fetch(ring: gl.tuple, at: gl.tuple, GROUP: gl.constexpr, wanted: gl.tensor = True) -> gl.tuple:
    """Wait for a stage and load this warpgroup's strip of it. If not `wanted`, the result is junk."""
    STAGES: gl.constexpr = ring[0].shape[0]
    words = reinterpret(ring[2], [2 * STAGES, 1, 1, STRIP, 16], unswizzled(4))
    offsets = reinterpret(ring[3], [2 * STAGES, 1, 1, STRIP], unswizzled(3))
    mbarrier.wait(ring[4].index(at[0]), at[1], wanted)
    return load_packed(words.index(2 * at[0] + GROUP), offsets.index(2 * at[0] + GROUP))


@gluon.jit
def _release(ring: gl.tuple, at: gl.tuple, STEPS: gl.constexpr) -> None:
    mbarrier.arrive(ring[5].index(advance(at, STEPS, ring)[0]))


@gluon.jit
def _multiply(
    weights: gl.tensor, tokens: gl.shared_memory_descriptor, short: gl.tensor, ADD: gl.constexpr
) -> gl.tensor:
    operand = as_operand(weights, tokens.shape[0])
    return hopper.warpgroup_mma(operand, tokens.permute([1, 0]), short, use_acc=ADD, is_async=True)


@gluon.jit
def _settle(PENDING: gl.constexpr, panels: gl.tuple) -> gl.tuple:
    if len(panels) == 1:
        settled = (hopper.warpgroup_mma_wait(PENDING, panels),)
    else:
        settled = hopper.warpgroup_mma_wait(2 * PENDING, panels)
    return settled


@gluon.jit
def promote(total: gl.tensor, short: gl.tensor) -> gl.tensor:
    """Opaque, so that the compiler keeps these additions ahead of the next wgmma on `short`."""
    return gl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [total, short], gl.float32, False, 1)


@gluon.jit
def chain(
    ring: gl.tuple,
    at: gl.tuple,
    packed: gl.tuple,
    short: gl.tuple,
    more: gl.tensor,
    GROUP: gl.constexpr,
    FRESH: gl.constexpr,
) -> gl.tuple:
    """512 of K into the short accumulators. One piece is expanded while DEPTH earlier ones multiply.

    Tiles over 128 tokens have registers only for pieces of 32.
    """
    PIECES: gl.constexpr = 1 if len(short) == 1 and short[0].shape[1] <= 128 else 4
    DEPTH: gl.constexpr = 1 if PIECES == 1 else 3
    WIDTH: gl.constexpr = STEP // PIECES
    for step in gl.static_range(CHAIN_STEPS):
        stage = advance(at, step, ring)[0]
        for piece in gl.static_range(PIECES):
            if step * PIECES + piece > DEPTH:
                short = _settle(DEPTH, short)
                if (step * PIECES + piece - DEPTH) % PIECES == 0:
                    _release(ring, at, (step * PIECES + piece - DEPTH) // PIECES - 1)
            weights = expand(packed, None if PIECES == 1 else piece, ring[0].shape[1])
            issued = ()
            for panel in gl.static_range(len(short)):
                tokens = ring[panel].index(stage).slice(WIDTH * piece, WIDTH, 1)
                issued += (_multiply(weights, tokens, short[panel], not FRESH or step + piece > 0),)
            short = issued
        packed = fetch(ring, advance(at, step + 1, ring), GROUP, step < CHAIN_STEPS - 1 or more)
    short = _settle(0, short)
    for step in gl.static_range(CHAIN_STEPS):
        if (step + 1) * PIECES + DEPTH >= CHAIN_STEPS * PIECES:
            _release(ring, at, step)
    return packed, short


@gluon.jit
def in_turn(ring: gl.tuple, at: gl.tuple, total: gl.tuple, GROUP: gl.constexpr) -> gl.tuple:
    """256 of K, expanded once for two panels of 128 tokens that take turns in one short accumulator."""
    after = advance(at, 1, ring)
    x0, x1 = ring[0].index(at[0]), ring[0].index(after[0])
    w0 = expand(fetch(ring, at, GROUP), None, 128)
    short = _multiply(w0, x0.slice(0, 128), gl.zeros_like(total[0]), False)
    w1 = expand(fetch(ring, after, GROUP), None, 128)
    first = promote(total[0], hopper.warpgroup_mma_wait(0, [_multiply(w1, x1.slice(0, 128), short, True)]))
    short = _multiply(w0, x0.slice(128, 128), gl.zeros_like(total[0]), False)
    second = hopper.warpgroup_mma_wait(0, [_multiply(w1, x1.slice(128, 128), short, True)])
    _release(ring, at, 0)
    _release(ring, at, 1)
    return first, promote(total[1], second)
