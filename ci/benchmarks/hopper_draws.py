"""The random cases that the Hopper cost model learns from. None has the shape of a model's layer in shapes/."""

import random
from itertools import islice

import numpy as np

from harness.hopper import MAIN_PAIRS, OTHER_PAIRS
from narrowgemm._bench.cases import Case
from narrowgemm_gluon.sm90.cost import fitted_network
from narrowgemm_gluon.sm90.heuristics import legal
from narrowgemm_gluon.sm90.workings import workings

from .hopper_cases import MODEL_SHAPES, ROWS

PAIRS = {(str(pair.a).removeprefix("torch."), pair.w): pair for pair in MAIN_PAIRS + OTHER_PAIRS}

_SHARES = [8 if formats in {row.formats for row in ROWS} else 1 for formats in PAIRS]
_TOKEN_RANGES = ((1, 17), (8, 41), (24, 66), (64, 130), (96, 260), (160, 520), (256, 1100), (512, 2600), (512, 16384))
_FEWEST_WEIGHTS, _MOST_WEIGHTS = 3e5, 3e8
_CHEAP_PRODUCTS = 8e10  # larger cases are drawn less often, in proportion
_POOL, _KEPT = 240, 80
_DEVIATIONS = 3


def _between(generator, low, high, multiple=1):
    return multiple * max(1, round(low * (high / low) ** generator.random() / multiple))


def _shape(generator, formats):
    """Layers are mostly round numbers, and those strides meet in the same banks of memory."""
    least = 128 if "128" in "".join(formats) else 64
    while True:
        low = generator.choice((256, 1500, 1500))
        n = _between(generator, low, 65536, generator.choice((64, 128, 256, 512, 1024)))
        k = _between(generator, low, 32768, generator.choice((least, 128, 512, 1024, 2048)))
        if _FEWEST_WEIGHTS < n * k < _MOST_WEIGHTS and (n, k) not in MODEL_SHAPES:
            return n, k


def _tokens(generator, low, high):
    """Half lie at a multiple of 16 or just past it, where the best tile changes."""
    m = _between(generator, low, high)
    return m if m < 16 or generator.random() < 0.5 else 16 * round(m / 16) + generator.choice((0, 1))


def drawn_cases(seed):
    """Endless, and with several values of M in a row for each weight."""
    generator = random.Random(seed)
    while True:
        (formats,) = generator.choices(list(PAIRS), _SHARES)
        n, k = _shape(generator, formats)
        for low, high in 2 * _TOKEN_RANGES:
            m, options = _tokens(generator, low, high), ("fast_accum",) * (generator.random() < 0.25)
            if generator.random() * m * n * k < _CHEAP_PRODUCTS and m * max(n, k) < _MOST_WEIGHTS:
                yield Case(*formats, m, n, k, options=options)


def hopes(problem, mode):
    """What each config may gain on the model's choice, as a logarithm, going by how far the members disagree."""
    configs = list(legal(problem, mode))
    times = fitted_network().log_times(*workings(problem, mode, configs))
    gains = times[:, times.mean(0).argmin(), None] - times
    return dict(zip(configs, gains.mean(0) + _DEVIATIONS * gains.std(0), strict=True))


def _doubt(case):
    pair = PAIRS[case.activations, case.weights]
    problem = pair.problem(case.m, case.n, case.k, fast_accum="fast_accum" in case.options)
    return max(hopes(problem, pair.kernel.traits(problem)).values())


def doubtful_cases(seed):
    """The drawn cases that the present model is least sure of. Most of its bad choices are among them."""
    cases = drawn_cases(seed)
    while pool := list(islice(cases, _POOL)):
        yield from (pool[index] for index in sorted(np.argsort([*map(_doubt, pool)])[-_KEPT:]))
