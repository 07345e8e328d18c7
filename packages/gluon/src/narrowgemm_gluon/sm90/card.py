"""How many blocks a card holds at once."""

LARGEST_CLUSTER = 8

# A cluster lies within one group of processors. These sizes fit where an H100 SXM's clusters start a second wave.
# Its other processors stand in pairs.
_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)
_PROCESSORS = 132


def clusters_held(size: int, blocks_per_processor: int, processors: int) -> int:
    """Another card is taken for an H100 SXM, scaled."""
    if size <= 2:
        return processors * blocks_per_processor // size
    return sum(group * blocks_per_processor // size for group in _GROUPS) * processors // _PROCESSORS
