"""A prefill warpgroup's main loops for sums that no step scales: 64 rows against a tile's columns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import wgmma
from .consumer import fetch, left_of
from .fragments import part, zero_chunks
from .ring import address_of, advance, release
from .scales import accumulate


@gluon.jit
def _chain(
    ring: gl.tuple, at: gl.tuple, held: gl.tuple, sums: gl.tuple, adds: gl.tensor, more: gl.tensor,
    STEPS: gl.constexpr, GROUP: gl.constexpr, TILE: gl.constexpr, MODE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """STEPS steps into `sums`. A piece is expanded while DEPTH earlier ones multiply.

    Wide tiles have registers only for pieces of 32 along K.
    """
    PIECES: gl.constexpr = 4 if TILE.columns > 128 and not MODE.left_is_direct else 1
    DEPTH: gl.constexpr = 1 if PIECES == 1 else 3
    for step in gl.static_range(STEPS):
        right = address_of(ring, advance(at, step, ring)[0], 0)
        for piece in gl.static_range(PIECES):
            if step * PIECES + piece > DEPTH and not MODE.left_is_direct:
                wgmma.drain(DEPTH)
                if (step * PIECES + piece - DEPTH) % PIECES == 0:
                    release(ring, at, (step * PIECES + piece - DEPTH) // PIECES - 1)
            left = left_of(ring, held, (), None if PIECES == 1 else piece, GROUP, MODE)
            sums = wgmma.start(
                left, right, sums, step + piece > 0 or adds, None if PIECES == 1 else piece, TILE.columns, MODE
            )
        if step > 0 and PIECES == 1 and (MODE.left_is_direct or step == STEPS - 1):
            wgmma.drain(1)
            release(ring, at, step - 1)
        held = fetch(ring, advance(at, step + 1, ring), step < STEPS - 1 or more, GROUP, TILE, MODE)
    sums = wgmma.finish(sums)
    release(ring, at, STEPS - 1)
    return advance(at, STEPS, ring), held, sums


@gluon.jit
def chained(
    ring: gl.tuple, at: gl.tuple, steps: gl.tensor, GROUP: gl.constexpr, TILE: gl.constexpr, MODE: gl.constexpr
) -> gl.tuple:
    """Straight into the total if the loop is "direct", else through a short sum for each group of steps."""
    STEPS: gl.constexpr = TILE.steps
    total, held = zero_chunks(TILE.columns, MODE), fetch(ring, at, True, GROUP, TILE, MODE)
    rest = steps % STEPS
    if TILE.loop == "direct":
        for left in range(steps, rest, -STEPS):
            at, held, total = _chain(ring, at, held, total, True, left > STEPS, STEPS, GROUP, TILE, MODE)
        for left in range(rest, 0, -1):
            at, held, total = _chain(ring, at, held, total, True, left > 1, 1, GROUP, TILE, MODE)
    else:
        short = total
        for left in range(steps, rest, -STEPS):
            at, held, short = _chain(ring, at, held, short, False, left > STEPS, STEPS, GROUP, TILE, MODE)
            total = accumulate(total, short, (), (), 0, MODE)
        if rest > 0:
            short = zero_chunks(TILE.columns, MODE)
            for left in range(rest, 0, -1):
                at, held, short = _chain(ring, at, held, short, True, left > 1, 1, GROUP, TILE, MODE)
            total = accumulate(total, short, (), (), 0, MODE)
    return at, total


@gluon.jit
def _take_turns(
    ring: gl.tuple, at: gl.tuple, total: gl.tuple, short: gl.tuple, never: gl.tensor,
    STEPS: gl.constexpr, GROUP: gl.constexpr, TILE: gl.constexpr, MODE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    WIDTH: gl.constexpr = TILE.columns // 2
    lefts: gl.tuple = ()
    added: gl.tuple = ()
    for panel in gl.static_range(2):
        for step in gl.static_range(STEPS):
            here = advance(at, step, ring)
            if panel == 0:
                lefts += (left_of(ring, fetch(ring, here, True, GROUP, TILE, MODE), (), None, GROUP, MODE),)
            right = address_of(ring, here[0], panel * WIDTH)
            short = wgmma.start(lefts[step], right, short, step > 0 or never, None, TILE.columns, MODE)
        for step in gl.static_range(panel * (STEPS - 1)):
            wgmma.drain(STEPS - 1 - step)
            release(ring, at, step)
        short = wgmma.finish(short)
        if panel == 1:
            release(ring, at, STEPS - 1)
        added += accumulate(part(total, panel * WIDTH, WIDTH), short, (), (), 0, MODE)
    return advance(at, STEPS, ring), added, short


@gluon.jit
def in_turns(
    ring: gl.tuple, at: gl.tuple, steps: gl.tensor, GROUP: gl.constexpr, TILE: gl.constexpr, MODE: gl.constexpr
) -> gl.tuple:
    """Two panels share two steps' left operands and take turns in one short sum, for want of registers for two.

    While one warpgroup adds up its short sum, the other's multiplies.
    """
    total, short, never = zero_chunks(TILE.columns, MODE), zero_chunks(TILE.columns // 2, MODE), wgmma.never(steps)
    for _ in range(steps // 2):
        at, total, short = _take_turns(ring, at, total, short, never, 2, GROUP, TILE, MODE)
    if steps % 2 == 1:
        at, total, short = _take_turns(ring, at, total, short, never, 1, GROUP, TILE, MODE)
    return at, total
