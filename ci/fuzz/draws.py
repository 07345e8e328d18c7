"""Drawing the fields of a case. `choose` picks from a list whose first entry is the simplest.

Traits are compiled into a kernel, and are drawn once for each variant. Sizes and data are drawn for each example.
"""

import math
from dataclasses import replace

from narrowgemm import Format
from narrowgemm._dispatch.registry import find_layout
from narrowgemm.backend.targets import COMPUTE_UNITS
from narrowgemm_formats import ROUNDINGS, TiledLayout
from narrowgemm_reference import ACTIVATIONS

from .arena import INPUT_ARRANGEMENTS, OUTPUT_ARRANGEMENTS
from .cases import FLOATS, GemmCase, QuantizeCase, Stored
from .values import GEMM_SPECIALS, GEMM_VALUES, QUANTIZER_SPECIALS, QUANTIZER_VALUES

_USUAL = ("dense", "padded", "padded")  # the fast paths take only these
_INPUTS = (*_USUAL, *INPUT_ARRANGEMENTS)
_RAGGED = (1, -1, 1, -1, 3, -3, 7, -9)
_ELEMENTS = (200_000, 200_000, 900_000)  # the most in one example's operands, unless its config needs more
_SPLIT_LENGTHS = (1024, 1536, 3072)  # records split only a long K


def _stored(choose, kind, layout):
    if kind in FLOATS:
        return Stored(kind, data=choose(_INPUTS))
    arrangement = find_layout(layout)
    free_data = isinstance(arrangement, TiledLayout) and arrangement.data is None
    free_scale = arrangement.stored_shapes(Format.of(kind), (256, 256))[1] is None
    return Stored(kind, layout, *(choose(_INPUTS) if free else "dense" for free in (free_data, free_scale)))


def gemm_traits(choose, kernel, tile, a, a_layout, w, w_layout):
    raw = all(kind not in FLOATS and Format.of(kind).element == "int8" for kind in (a, w)) and not choose(range(4))
    return GemmCase(
        kernel=kernel,
        tile=tile,
        a=_stored(choose, a, a_layout),
        w=_stored(choose, w, w_layout),
        bias=None if raw else choose([None, _stored(choose, choose(FLOATS), "plain")]),
        activation=None if raw else choose([None, None, None, *ACTIVATIONS]),
        out="int32" if raw else choose(FLOATS),
        out_data=choose([None, None, *_USUAL, *OUTPUT_ARRANGEMENTS]),
        fast_accum=choose([False, True]),
    )


def quantizer_traits(choose, kernel, tile, x, format, layout):
    static = choose([None, choose(_INPUTS)]) if layout == "plain" else None
    rounding = choose(ROUNDINGS) if Format.of(format).scale == "e8m0" and not static else None
    x = _stored(choose, x, "plain")
    return QuantizeCase(kernel=kernel, tile=tile, x=x, format=format, layout=layout, rounding=rounding, static=static)


def _near(choose, units, most, grains):
    """A few grains to one side of a multiple of a unit, or on it if the grain is the largest."""
    unit, grain = choose(units), choose(grains)
    count = choose(range(max(1, most // unit) + 1))
    return abs(count * unit + grain * choose(_RAGGED if grain < 16 else (0, 0, 0, *_RAGGED))) or unit


def _grains(size, largest, smallest=1):
    """Mostly that of the variant's own size, since compilers specialize on it."""
    every = [grain for grain in (1, 2, 8, 16, 32) if smallest <= grain <= largest]
    return every if size == 1 else [math.gcd(size, largest)] * 15 + every


def least_k(case):
    """4-bit data needs an even K."""
    kinds = (case.a.kind, case.w.kind) if isinstance(case, GemmCase) else (case.format,)
    return max(1 if kind in FLOATS else Format.of(kind).per_byte for kind in kinds)


def with_sizes(choose, case, edges, arch):
    gemm, per_byte = isinstance(case, GemmCase), least_k(case)
    batch = choose([1, 1, 1, case.batch, 2, 3])
    m = _near(choose, [edges.m] * 4 + [16, 128], max(2 * edges.m, 64) // batch, [1] * 5 + [16])
    n = _near(choose, [edges.n, edges.n, 64, 16], 2 * edges.n // batch, _grains(case.n, 16)) if gemm else 0
    longest = min((2 * edges.depth + 1) * edges.k * per_byte, choose(_ELEMENTS) // (batch * (m + n)))
    longest = max(longest, case.split * choose(_SPLIT_LENGTHS))
    k = _near(choose, [edges.k] * 3 + [128], longest, _grains(case.k, 32, per_byte))
    processors = choose([case.processors, COMPUTE_UNITS[arch], COMPUTE_UNITS[arch], 2, 3, 5, 7, 12])
    case = replace(case, batch=batch, m=m, k=k, processors=processors, pick=choose(range(4)))
    return replace(case, n=n, batched=choose([case.batched, "aw", "w", "a"])) if gemm else case


def with_data(choose, case):
    gemm = isinstance(case, GemmCase)
    values, specials = (GEMM_VALUES, GEMM_SPECIALS) if gemm else (QUANTIZER_VALUES, tuple(QUANTIZER_SPECIALS))
    special, twice = choose([None] * 2 * len(specials) + list(specials)), choose([False] * 7 + [True])
    return replace(case, values=choose(values), special=special, seed=choose(range(256)), twice=twice)


def emptied(choose, case):
    """With one size zero. Tiled layouts need not hold such a tensor."""
    if isinstance(case, QuantizeCase):
        return replace(case, layout="plain", **{choose(["m", "k", "batch"]): 0})
    plain = {"a": case.a._replace(layout="plain"), "w": case.w._replace(layout="plain")}
    return replace(case, **plain, **{choose(["m", "n", "k", "batch"]): 0})
