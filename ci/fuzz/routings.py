"""Routings from a seed: the ids of slots, and the offsets or counts that follow from them."""

from typing import NamedTuple

import numpy as np

import narrowgemm_reference as reference

ROUTINGS = ("uniform", "tile edges", "empty experts", "skipped", "repeated", "one expert", "tile edges", "all skipped")
SENSELESS = "senseless"  # offsets or counts that fall, or lie outside the rows; only the bounds are then checked

_FAR = 2**31 - 1


class Slots(NamedTuple):
    """`ids` is [tokens, top_k], and `local` has each slot's expert, or -1 if it is skipped."""

    ids: np.ndarray
    expert_map: np.ndarray | None
    local: np.ndarray


def _local(random, routing, count, experts, edge):
    uniform = random.integers(experts, size=count)
    if routing == "tile edges":  # the slots that are left over are skipped
        sizes = np.maximum(0, edge * random.integers(3, size=experts) + random.integers(-1, 2, size=experts))
        return random.permutation(np.append(np.repeat(random.permutation(experts), sizes), np.full(count, -1))[:count])
    return {
        "empty experts": random.permutation(experts)[uniform % max(1, experts // 3)],
        "skipped": np.where(random.random(count) < 0.5, -1, uniform),
        "one expert": np.full(count, random.choice([0, experts - 1])),
        "all skipped": np.full(count, -1),
    }.get(routing, uniform)


def map_length(experts):
    return 2 * experts + 1


def slots(random, routing, shape, experts, edge, mapped=False, dtype="int32"):
    """Slots are skipped in every way there is. With `mapped`, the experts are scattered among twice as many ids."""
    local = _local(random, routing, shape[0] * shape[1], experts, edge).reshape(shape)
    if routing == "repeated":
        local[:, 1:] = local[:, :1]
    table, known = None, map_length(experts) if mapped else experts
    skips = [-1, -1, known, -7, _FAR, -_FAR - 1, *[2**32, -(2**32)] * (dtype == "int64")]
    ids = local
    if mapped:
        order, table = random.permutation(known), np.full(known, -1, dtype)
        table[order[:experts]], table[order[-1]] = np.arange(experts), experts
        ids, skips = order[local], [*skips, *order[experts:][[0, 0, -1]]]
    ids = np.where(local < 0, random.choice(skips, shape), ids).astype(dtype)
    assert (reference.local_experts(ids, experts, table) == local).all()
    return Slots(ids, table, local)


def counts(random, routing, rows, experts, edge):
    """Of the rows that are there in each matrix."""
    choices = {
        "tile edges": [edge - 1, edge, edge + 1, rows - 1, rows],
        "empty experts": [0, 0, 1, rows],
        "all skipped": [0],
    }.get(routing, range(rows + 1))
    return senseless(random, rows, experts) if routing == SENSELESS else random.choice(choices, experts).clip(0, rows)


def senseless(random, rows, experts):
    return random.choice([0, 1, rows // 2, rows, rows + 1, -1, -_FAR - 1, _FAR, 2 * rows], experts)
