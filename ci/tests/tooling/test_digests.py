"""A report goes stale when a kernel's code changes, and not when it is moved, renamed or commented."""

import pytest

from harness.sources import code_digest

HELPERS = """
import triton.language as tl
STEP = 128
class Tile(NamedTuple):
    rows: int
    columns: int
def fetch(pointer, inside):
    return tl.load(pointer, mask=inside)
def store(pointer, inside):
    return tl.store(pointer, 0, mask=inside)
"""
KERNEL = """
from .helpers import STEP, fetch
def kernel(x, tile, SIZE: tl.constexpr):
    total = fetch(x + STEP, inside=tile.rows)
    return total * SIZE
"""


def changed(*pairs):
    sources = [HELPERS, KERNEL]
    for old, new in pairs:
        assert any(old in source for source in sources)
        sources = [source.replace(old, new) for source in sources]
    return code_digest(sources)


def test_a_move_changes_nothing():
    start, _, store = HELPERS.partition("def store")
    moved = [KERNEL, f"import triton.language as tl\ndef store{store}", start]
    assert code_digest(moved) == code_digest([KERNEL + HELPERS]) == changed()


@pytest.mark.parametrize(
    "edit",
    [
        *(("fetch", "load"), ("STEP", "K_TILE"), ("total", "accumulator"), ("rows", "m"), ("inside", "mask")),
        ("    total =", '    """Words."""\n    # More words.\n    total ='),
        ("(x, tile,", "(x: int, tile: Tile,"),
    ],
)
def test_a_rename_or_a_comment_changes_nothing(edit):
    assert changed(edit) == changed()


@pytest.mark.parametrize(
    "edit",
    [
        *(("128", "64"), ("x + STEP", "x - STEP"), ("tile.rows", "tile.columns"), ("= fetch(", "= store(")),
        *(("tl.load", "tl.atomic_add"), ("pointer, mask=", "pointer, other="), (": tl.constexpr", "")),
        ("total * SIZE", "total * x"),
    ],
)
def test_any_other_change_counts(edit):
    assert changed(edit) != changed()
