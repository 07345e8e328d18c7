"""Choosing what to compile, from a seed, so that every config, format and layout of a kernel is reached."""

import math
import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice

from narrowgemm.backend import GemmKernel

from .cases import Case, GemmCase
from .checking import CannotFuzzError, choice_for, kernel_named
from .compiles import compiles
from .configs import Edges
from .draws import gemm_traits, least_k, quantizer_traits, with_sizes
from .survey import survey

_ATTEMPTS = 400
_SIZES_PER_ATTEMPT = 12


@dataclass(frozen=True)
class Variant:
    """The cases that need no compile beyond `witness`'s. A `narrowest` one has the least N and K that are legal."""

    witness: Case
    edges: Edges
    narrowest: bool = False


def _roomy(case):
    """A size or dense stride of 1 is compiled in, and would leave the variant few other sizes."""
    return min(case.m, getattr(case, "n", 2)) > 1 and case.k > 128


class _Chooser:
    def __init__(self, kernel, arch, seed):
        self.kernel, self.arch, self.used = kernel, arch, Counter()
        self.traits = gemm_traits if isinstance(kernel, GemmKernel) else quantizer_traits
        self.choose = random.Random(f"{seed} {kernel.name} {arch}").choice

    def least_used(self, keys):
        uses = {key: sum(math.log(0.1 + self.used[part]) for part in enumerate(key)) for key in keys}
        fewest = min(uses.values()) + 1e-6
        return self.choose([key for key in keys if uses[key] < fewest])

    def sized(self, case, edges, count):
        drawn = (with_sizes(self.choose, case, edges, self.arch) for _ in range(count))
        return (case for case in drawn if _roomy(case) and choice_for(case, self.arch))

    def variant(self, tile, keys, split=False):
        key, edges = self.least_used(keys), Edges.of(tile)
        self.used.update(enumerate(key))
        for _ in range(_ATTEMPTS):
            traits = replace(self.traits(self.choose, self.kernel.name, str(tile), *key), split=split)
            for witness in self.sized(traits, edges, _SIZES_PER_ATTEMPT):
                return Variant(witness, edges)
        raise CannotFuzzError(f"{self.kernel.name} accepts no drawn problem for {tile} with {key}")

    def split_twin(self, variant):
        """The same traits with K split, at the sizes that need the fewest new compiles; None if there is none."""
        known = compiles(choice_for(variant.witness, self.arch))
        found = islice(self.sized(replace(variant.witness, split=True), variant.edges, _ATTEMPTS), 6)
        witness = min(found, key=lambda case: len(compiles(choice_for(case, self.arch)) - known), default=None)
        return witness and Variant(witness, variant.edges)

    def narrowest(self, variant):
        witness = replace(variant.witness, n=1) if isinstance(variant.witness, GemmCase) else variant.witness
        cases = (replace(witness, k=k) for k in (least_k(witness), 16, 32, 64, 128))
        return next((Variant(case, variant.edges, True) for case in cases if choice_for(case, self.arch)), None)


def variants_of(name, arch, seed, thorough):
    """The names of all of a kernel's configs, and its variants: unless `thorough`, one of its smallest tile."""
    chooser = _Chooser(kernel_named(name), arch, seed)
    tiles = survey(chooser.kernel, arch)
    names = [f"{tile}{' split' * split}" for tile, keys in tiles.items() for split in keys if keys[split]]
    if not tiles:
        return names, []
    whole = sorted((tile for tile in tiles if tiles[tile][False]), key=lambda tile: Edges.of(tile).size)
    if not thorough:
        return names, [chooser.variant(whole[0], tiles[whole[0]][False])]
    variants = []
    for tile, keys in tiles.items():
        unsplit = chooser.variant(tile, keys[False]) if keys[False] else None
        twin = chooser.split_twin(unsplit) if unsplit and keys[True] else None
        variants += [unsplit, twin or (chooser.variant(tile, keys[True], split=True) if keys[True] else None)]
    small_first = sorted(filter(None, variants), key=lambda variant: variant.edges.size)
    variants.append(next(filter(None, map(chooser.narrowest, small_first)), None))
    for part in dict.fromkeys(part for tile in whole for key in tiles[tile][False] for part in enumerate(key)):
        if not chooser.used[part]:
            having = {tile: [key for key in tiles[tile][False] if key[part[0]] == part[1]] for tile in whole}
            tile = chooser.choose([tile for tile in whole if having[tile]])
            variants.append(chooser.variant(tile, having[tile]))
    return names, [variant for variant in variants if variant]
