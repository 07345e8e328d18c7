"""Choosing what to compile, from a seed, so that every config, format, layout and feature of a kernel is reached."""

import math
import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice

from .checking import CannotFuzzError, choices_for
from .compiles import compiles
from .configs import Edges
from .kinds import kind_of, subjects
from .kinds.base import Case
from .survey import survey

_ATTEMPTS = 150
_SIZES_PER_ATTEMPT = 12


@dataclass(frozen=True)
class Variant:
    """The cases that need no compile beyond `witness`'s. A `narrowest` one has the least N and K that are legal."""

    witness: Case
    edges: Edges
    narrowest: bool = False


def _parts(key):
    return list(enumerate(key))


class _Chooser:
    def __init__(self, kernel, arch, seed):
        self.kernel, self.arch, self.kind, self.used = kernel, arch, kind_of(kernel), Counter()
        self.choose = random.Random(f"{seed} {kernel.name} {arch}").choice

    def by_routing(self, keys):
        """The keys with no routing, and those with one. An empty list is left out."""
        groups = ([key for key in keys if self.kind.is_routed(key) == routed] for routed in (False, True))
        return [group for group in groups if group]

    def least_used(self, keys):
        uses = {key: sum(math.log(0.1 + self.used[part]) for part in _parts(key)) for key in keys}
        fewest = min(uses.values()) + 1e-6
        return self.choose([key for key in keys if uses[key] < fewest])

    def sized(self, case, edges, count):
        drawn = (case.resized(self.choose, edges, self.arch) for _ in range(count))
        return (case for case in drawn if case.roomy and choices_for(case, self.arch))

    def variant(self, tile, keys, split=False):
        """None if no case that is drawn reaches the tile, which then shows as a config that was not reached."""
        key, edges = self.least_used(keys), Edges.of(tile)
        self.used.update(_parts(key))
        for _ in range(_ATTEMPTS):
            traits = replace(self.kind.drawn(self.choose, self.kernel, str(tile), key), split=split)
            for witness in self.sized(traits, edges, _SIZES_PER_ATTEMPT):
                return Variant(witness, edges)
        return None

    def split_twin(self, variant):
        """The same traits with K split, at the sizes that need the fewest new compiles; None if there is none."""
        known = compiles(choices_for(variant.witness, self.arch))
        found = islice(self.sized(replace(variant.witness, split=True), variant.edges, _ATTEMPTS), 6)
        witness = min(found, key=lambda case: len(compiles(choices_for(case, self.arch)) - known), default=None)
        return witness and Variant(witness, variant.edges)

    def narrowest(self, variant):
        cases = (case for case in variant.witness.narrowed() if choices_for(case, self.arch))
        return next((Variant(case, variant.edges, True) for case in cases), None)

    def few(self, tiles):
        """Of the smallest tile: one with no routing and one with, or for a quantizer one plain and one fused."""
        for second in (False, True):
            groups = {tile: [key for key in tiles[tile][False] if self._is_second(key) == second] for tile in tiles}
            drawn = (self.variant(tile, keys) for tile, keys in groups.items() if keys)
            yield next(filter(None, drawn), None)

    def _is_second(self, key):
        return self.kind.is_routed(key) or bool(getattr(key, "fusion", None))

    def all(self, tiles):
        found = []
        for tile, keys in tiles.items():
            unsplit = [self.variant(tile, group) for group in self.by_routing(keys[False])]
            twin = self.split_twin(unsplit[0]) if unsplit and unsplit[0] and keys[True] else None
            found += [*unsplit, twin or (self.variant(tile, keys[True], split=True) if keys[True] else None)]
        found.append(next(filter(None, map(self.narrowest, filter(None, found))), None))
        for part in dict.fromkeys(part for keys in tiles.values() for key in keys[False] for part in _parts(key)):
            if not self.used[part]:
                having = {tile: [key for key in tiles[tile][False] if key[part[0]] == part[1]] for tile in tiles}
                tile = self.choose([tile for tile in tiles if having[tile]])
                found.append(self.variant(tile, having[tile]))
        return found


def variants_of(name, arch, seed, thorough, routed=False):
    """The names of a kernel's configs, and its variants: unless `thorough`, two at most. `routed` keeps only such."""
    chooser = _Chooser(next(subject for subject in subjects() if subject.name == name), arch, seed)
    tiles = dict(sorted(survey(chooser.kernel, arch).items(), key=lambda entry: Edges.of(entry[0]).size))
    for keys in tiles.values() if routed else ():
        keys |= {split: list(filter(chooser.kind.is_routed, keys[split])) for split in keys}
    names = [f"{tile}{' split' * split}" for tile, keys in tiles.items() for split in keys if keys[split]]
    variants = list(filter(None, chooser.all(tiles) if thorough else chooser.few(tiles)))
    if names and not variants:
        raise CannotFuzzError(f"{name} accepts none of the problems that were drawn")
    return names, variants
