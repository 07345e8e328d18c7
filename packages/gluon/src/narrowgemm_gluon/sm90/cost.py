"""Each config's time, as a small neural network corrects its rough time. It only has to rank them.

`network.npz` holds the weights, which `benchmarks.hopper_fit` fits to H100 timings.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from importlib.resources import files

import numpy as np

from narrowgemm.backend import Epilogue, GemmProblem, View
from narrowgemm_formats import ceil_div

from .configs import Config
from .traits import Traits
from .workings import Floats, workings

_DECIMALS = 6  # hosts round sums differently, and must still agree on which of two equal times comes first
_EXACT_TOKENS, _TOKEN_STEP = 128, 16


def _silu(x: Floats) -> Floats:
    sigmoid: Floats = (1 + np.tanh(x / 2)) / 2
    return x * sigmoid


@dataclass(frozen=True, eq=False)
class Network:
    """Several members, each fitted from another random start. They lie along the weights' first axis.

    Features are held to the range that the fit saw, so that past it only the rough time grows.
    """

    low: Floats
    high: Floats
    mean: Floats
    spread: Floats
    first: Floats
    later: Floats
    biases: Floats
    last: Floats

    def log_times(self, rough: Floats, features: Floats) -> Floats:
        """A row for each member, and a column for each config."""
        standard = (features.clip(self.low, self.high) - self.mean) / self.spread
        state = _silu(standard @ self.first + self.biases[:, :1])
        for layer in range(self.later.shape[1]):
            state += _silu(state @ self.later[:, layer] + self.biases[:, layer + 1, None])
        corrected: Floats = np.log(rough) + np.einsum("mcw,mw->mc", state, self.last)
        return corrected


@cache
def fitted_network() -> Network:
    with files(__package__).joinpath("network.npz").open("rb") as file:
        return Network(**{name: array.astype(np.float64) for name, array in np.load(file).items()})


def _representative(problem: GemmProblem) -> GemmProblem:
    """The same for every M that the wide tiles cover alike, and for any strides, output and bias."""
    m = problem.m if problem.m <= _EXACT_TOKENS else ceil_div(problem.m, _TOKEN_STEP) * _TOKEN_STEP
    nowhere = View(problem.a.data.dtype, (), ())
    a = problem.a._replace(data=nowhere, scale=None)
    return replace(problem, m=m, a=a, out=nowhere, epilogue=Epilogue())


@lru_cache(maxsize=8192)
def _ordered(problem: GemmProblem, traits: Traits, configs: tuple[Config, ...], network: Network) -> tuple[Config, ...]:
    scores = network.log_times(*workings(problem, traits, configs)).mean(0).round(_DECIMALS)
    return tuple(configs[index] for index in scores.argsort(kind="stable"))


def fastest_first(problem: GemmProblem, traits: Traits, configs: Sequence[Config], network: Network) -> list[Config]:
    """The network takes the host milliseconds, and a server meets a new M at almost every step."""
    return list(_ordered(_representative(problem), traits, tuple(configs), network))
