"""Routing as the caller gave it, and each slot's expert."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from narrowgemm.backend import Slots

from ..launcher import Pointer


class Routing(NamedTuple):
    """`expert_map` may be None, and has `mapped` entries otherwise."""

    ids: Any
    expert_map: Any
    mapped: Any
    experts: Any


def routing(slots: Slots, experts: int) -> Routing:
    ids, table = Pointer("ids", slots.ids.dtype), slots.expert_map
    if table is None:
        return Routing(ids, None, None, experts)
    return Routing(ids, Pointer("expert_map", table.dtype), table.shape[-1], experts)


@triton.jit
def expert_of(routing: Routing, slots: tl.tensor, exist: tl.tensor) -> tl.tensor:
    """Each slot's expert, or the number of experts if the slot is skipped or does not exist."""
    ids = tl.load(routing.ids + slots, exist, -1)
    if routing.expert_map is not None:
        ids = tl.load(routing.expert_map + ids, (ids >= 0) & (ids < routing.mapped), -1)
    return tl.where((ids >= 0) & (ids < routing.experts), ids, routing.experts).to(tl.int32)
