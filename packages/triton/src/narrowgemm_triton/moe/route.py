"""A stable counting sort of slots by expert, with no atomics.

A slot's key is its expert followed by its index, and its place is the number of lesser keys. Counting those directly
is quadratic, so it is done within chunks. With one chunk that is the whole sort. With more, a second kernel adds up
the chunks' counts, and a third moves each slot past the other chunks' lesser keys. Skipped slots sort last.
"""

import triton
import triton.language as tl

from ..device.pdl import grid_dependency_wait
from ..device.slots import Routing, expert_of


@triton.jit
def _store_places(
    gather: tl.tensor, positions: tl.tensor, slots: tl.tensor, places: tl.tensor, kept: tl.tensor, exist: tl.tensor,
    per_row: tl.tensor,
) -> None:  # fmt: skip
    tl.store(gather + places, slots // per_row, exist)
    tl.store(positions + slots, tl.where(kept, places, -1), exist)


@triton.jit(do_not_specialize=["count", "filled", "chunks"])
def sort_chunks(
    routing: Routing, ends: tl.tensor, gather: tl.tensor, positions: tl.tensor,
    count: tl.tensor, filled: tl.tensor, chunks: tl.tensor, per_row: tl.tensor,
    CHUNK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Count a chunk's keys below each of its slots' keys, and below each expert's end. A chunk has up to `filled`.

    `ends` is [experts, chunks]. If `gather` is None, `positions` gets the places within the chunks.
    """
    slot_programs = tl.cdiv(filled, QUERIES)
    programs = slot_programs + tl.cdiv(routing.experts, QUERIES)
    chunk, program = tl.program_id(0) // programs, tl.program_id(0) % programs
    first, for_slots = chunk * CHUNK, program < slot_programs
    index = tl.where(for_slots, program, program - slot_programs) * QUERIES + tl.arange(0, QUERIES)
    exist = for_slots & (first + index < count)
    grid_dependency_wait(PDL)
    expert = expert_of(routing, first + index, exist)
    queries = tl.where(for_slots, expert * CHUNK + index, (index + 1) * CHUNK)
    lesser = tl.zeros((QUERIES,), tl.int32)
    for start in tl.static_range(0, CHUNK, KEYS):
        if start == 0 or start < filled:
            others = start + tl.arange(0, KEYS)[None, :]
            keys = expert_of(routing, first + others, first + others < count) * CHUNK + others
            lesser -= tl.sum((keys - queries[:, None]) >> 31, 1)  # a third fewer instructions than a comparison
    tl.store(ends + index * chunks + chunk, lesser, ~for_slots & (index < routing.experts))
    if gather is None:
        tl.store(positions + first + index, lesser, exist)
    else:
        _store_places(gather, positions, index, lesser, expert < routing.experts, exist, per_row)


@triton.jit
def _span(ends: tl.tensor, expert: tl.tensor, chunk: tl.tensor, experts: tl.tensor, chunks: tl.tensor) -> tl.tuple:
    """Where an expert's slots start and end within each chunk."""
    entries, exist = ends + expert * chunks + chunk, chunk < chunks
    return tl.load(entries - chunks, exist & (expert > 0), 0), tl.load(entries, exist & (expert < experts), 0)


@triton.jit(do_not_specialize=["chunks"])
def scan_chunks(
    ends: tl.tensor, shifts: tl.tensor, offsets: tl.tensor, chunks: tl.tensor, experts: tl.tensor,
    CHUNK: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each expert, and one for the skipped slots.

    `shifts` is [chunks, experts + 1]. The entry counts the expert's slots in earlier chunks, and all earlier experts'
    slots in other chunks.
    """
    expert = tl.program_id(0)
    grid_dependency_wait(PDL)
    starts, all_ends = tl.zeros((WIDTH,), tl.int32), tl.zeros((WIDTH,), tl.int32)
    for first in range(0, chunks, WIDTH):
        start, end = _span(ends, expert, first + tl.arange(0, WIDTH), experts, chunks)
        starts, all_ends = starts + start, all_ends + end
    placed = tl.sum(starts)
    tl.store(offsets + expert, tl.sum(all_ends), expert < experts)
    for first in range(0, chunks, WIDTH):
        chunk = first + tl.arange(0, WIDTH)
        start, end = _span(ends, expert, chunk, experts, chunks)
        sizes = tl.where(expert < experts, end, CHUNK) - start
        tl.store(shifts + chunk * (experts + 1) + expert, placed + tl.cumsum(sizes) - sizes - start, chunk < chunks)
        placed += tl.sum(sizes)


@triton.jit(do_not_specialize=["count"])
def merge_chunks(
    routing: Routing, shifts: tl.tensor, gather: tl.tensor, positions: tl.tensor, count: tl.tensor, per_row: tl.tensor,
    CHUNK: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    slots = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    exist = slots < count
    grid_dependency_wait(PDL)
    expert, within = expert_of(routing, slots, exist), tl.load(positions + slots, exist, 0)
    places = within + tl.load(shifts + slots // CHUNK * (routing.experts + 1) + expert, exist, 0)
    _store_places(gather, positions, slots, places, expert < routing.experts, exist, per_row)
