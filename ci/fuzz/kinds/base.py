"""What all kinds of call share.

A case's fields are drawn by `choose`, which picks from a list whose first entry is the simplest. Its *traits* are
compiled into a kernel, and are drawn once for each variant. Sizes and data are drawn for each example.
"""

import math
from dataclasses import dataclass, replace

import torch

import narrowgemm as ng
from narrowgemm._dispatch.running import run
from narrowgemm._dispatch.settings import Settings, current_settings
from narrowgemm._ops.matrices import NeedsCopyError
from narrowgemm.backend import Choice, kernels, pin

from ..arena import Arena
from ..configs import is_split, tile_of

GATES = {
    "silu": ng.Gate("silu"),
    "gpt-oss": ng.Gate("silu", alpha=1.702, beta=1.0, limit=7.0, interleaved=True),
    "clamped": ng.Gate("silu", limit=2.0),
    "gelu": ng.Gate("gelu_tanh", interleaved=True),
    "relu": ng.Gate("relu"),
}
ELEMENTS = (200_000, 200_000, 900_000)  # the most in one example's operands, unless its config needs more

_RAGGED = (1, -1, 1, -1, 3, -3, 7, -9)


def near(choose, units, most, grains):
    """A few grains to one side of a multiple of a unit, or on it if the grain is the largest."""
    unit, grain = choose(units), choose(grains)
    count = choose(range(max(1, most // unit) + 1))
    return abs(count * unit + grain * choose(_RAGGED if grain < 16 else (0, 0, 0, *_RAGGED))) or unit


def grains(size, largest, smallest=1):
    """Mostly that of the variant's own size, since compilers specialize on it."""
    every = [grain for grain in (1, 2, 8, 16, 32, 64) if smallest <= grain <= largest]
    return every if size == 1 else [max(smallest, math.gcd(size, largest))] * 15 + every


@dataclass(frozen=True, kw_only=True)
class Case:
    """One call, described wholly by literals, so that its `repr` reproduces it.

    Its config is number `pick` of those with this `tile` and `split` on a GPU of `compute_units`. A small GPU's
    schedules are legal on a large one, and split K or loop over tiles at sizes quick to check.

    Each kind also has `probes`, which yields a key for each way to call a kernel and some problems of that way;
    `drawn`, which draws the traits for a key; `resized`; `formats`, in words; and `call`, which lays out its tensors.
    """

    kernel: str
    tile: str = "None"
    split: bool = False
    compute_units: int = 1
    pick: int = 0
    batch: int = 1
    m: int = 1
    k: int = 1
    values: str = "exact"
    special: str | None = None
    routing: str | None = None
    seed: int = 0
    twice: bool = False

    weight = 1  # its share of the long profile's examples

    @staticmethod
    def is_routed(key):
        """Whether the cases of that key have a routing."""
        return True

    @property
    def config_name(self):
        return self.tile + " split" * self.split

    @property
    def work(self):
        return self.batch * self.m * self.k

    @property
    def empty(self):
        return self.work == 0

    @property
    def roomy(self):
        """A size or dense stride of 1 is compiled in, and would leave a variant few other sizes."""
        return self.m > 1

    @property
    def leading(self):
        return () if self.batch == 1 else (self.batch,)

    def refilled(self, choose):
        """With other data."""
        return replace(self, seed=choose(range(256)), twice=choose([False] * 7 + [True]))

    def emptied(self, choose):
        """With one size zero, if users can make such a call."""
        return self

    def narrowed(self):
        """With its least N and K, in order of size."""
        return []


class Call:
    """A case's tensors in an arena. `outputs` are the slots that it may write, beside `spare_bytes` that it allocates.

    Each kind has `problem`, `write`, which fills a buffer and returns the plain inputs, `run` and `check`.
    """

    outputs, spare_bytes = (), 0

    def __init__(self, case):
        self.case, self.arena = case, Arena()

    def blank(self):
        return torch.empty(self.arena.size, dtype=torch.uint8)

    def choices(self, arch):
        """Of the kernels that it runs; none unless the kernel's record allows the case."""
        try:
            case, problem = self.case, self.problem(Settings(target=arch))
        except NeedsCopyError:  # no kernel would see these strides
            return ()
        kernel = next(kernel for kernel in kernels() if kernel.name == case.kernel)
        layouts = kernel.layouts_for(problem)
        if kernel.declines(problem) or any(getattr(problem, name).layout not in layouts[name] for name in layouts):
            return ()
        configs = kernel.configs(replace(problem, target=problem.target._replace(compute_units=case.compute_units)))
        configs = [config for config in configs if is_split(config) == case.split and str(tile_of(config)) == case.tile]
        return (Choice(kernel, sorted(configs, key=str)[case.pick % len(configs)], problem),) if configs else ()

    def forced(self, choices):
        return pin(self.case.kernel, choices[0].config)

    def launch(self, choice, buffer, inputs, outputs):
        """For problems that only `moe` makes, the plan is run directly. `inputs` and `outputs` have slots by name."""
        read, written = ({name: slot.on(buffer) for name, slot in named.items() if slot} for named in (inputs, outputs))
        run(choice, read, written, current_settings())
