"""What the fuzzer reads from a config of any back end, by the names of its fields."""

from dataclasses import replace
from typing import NamedTuple


def tile_of(config):
    """The part that is compiled in, without the schedule."""
    tile = getattr(config, "tile", config)
    return replace(tile, splits=1) if hasattr(tile, "splits") else tile


def is_split(config):
    return getattr(config, "splits", 1) > 1 or getattr(config, "split", 0) > 0


class Edges(NamedTuple):
    """A tile's extent along M and N, what one iteration takes of K, and the iterations that it holds in flight."""

    m: int
    n: int
    k: int
    depth: int

    @property
    def size(self):
        return self.m * self.n, self.k

    @staticmethod
    def of(tile):
        fields = tile._asdict() if hasattr(tile, "_asdict") else getattr(tile, "__dict__", {})

        def first(*names, default):
            return next((fields[name] for name in names if name in fields), default)

        m, n = first("m", "columns", "rows", default=128), first("n", default=128)
        k = first("runs", "blocks", "k_tiles", default=1) * first("k", "run", default=32 if "blocks" in fields else 128)
        return Edges(*((n, m) if fields.get("swapped") else (m, n)), k, first("stages", "buffers", default=1))
