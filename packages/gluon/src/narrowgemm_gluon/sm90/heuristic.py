from dataclasses import replace
from .configs import *

DECODE_BLOCKS = (
    Decode(8, 1, 4, 4, 3),
    Decode(16, 1, 4, 4, 3),
    Decode(32, 2, 8, 2, 3),
    Decode(64, 2, 4, 2, 3),
    Decode(64, 4, 16, 2, 3),
)
PREFILL_TILES = (
    PrefillTile(128, True, 4, 8, 1),
    PrefillTile(192, True, 4, 4, 3),
    PrefillTile(256, True, 2, 4, 4),
    PrefillTile(256, False, 4, 4, 4),
)


def schedules(tile, problem):
    tiles, groups, sms = tile.tiles(problem), tile.groups(problem), problem.processors
    rest = tiles % sms
    options = [(sms, rest), (sms // tiles * tiles, tiles) if tiles < sms else (sms, rest + sms)]
    return [
        Prefill(tile, *o)
        for o in sorted({(min(tiles, sms), 0)} | {(b, s) for b, s in options if s % b and s * groups >= b})
    ]


def ranked(problem):
    d = [
        replace(b, splits=s, ahead=8)
        for b in DECODE_BLOCKS
        if b.tokens >= min(problem.m, 64) and (b.steps == 4 or not problem.batch_invariant)
        for s in (2, 1, 3, 9)
        if s <= b.groups(problem) and (s == 1 or not problem.batch_invariant)
    ]
    p = [
        c
        for t in PREFILL_TILES
        if t.promote or problem.fast_accum
        for c in schedules(t, problem)
        if not (problem.batch_invariant and c.split)
    ]
    return d + p if problem.m <= 64 else p + d
