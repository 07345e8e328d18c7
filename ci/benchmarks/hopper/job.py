"""A job: the cases that share one set of weights, and the contenders that run them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch

from narrowgemm._bench.cases import FLOATS
from narrowgemm._bench.timing import race

OURS = "ours"  # our variants have names that start with it, and every other contender is a peer
FAST = "ours with fast_accum"
GROUPS_OF_128 = "ours in groups of 128"
DEVICE = torch.device("cuda")

_ROUNDS = 3


class Mode(NamedTuple):
    activations: str
    weights: str

    @property
    def kind(self):
        """The activations as `prepare` takes them."""
        return FLOATS.get(self.activations, self.activations)

    @property
    def out_dtype(self):
        return FLOATS.get(self.activations, torch.bfloat16)

    def __str__(self):
        return f"{self.activations} x {self.weights}" if self.weights else self.activations


class Case(NamedTuple):
    m: int
    variant: str = ""


@dataclass(frozen=True)
class Job(ABC):
    """It is sent to a worker, so its tensors are made there, on first use."""

    suite: str
    mode: Mode
    cases: tuple[Case, ...]

    @property
    @abstractmethod
    def subject(self):
        """The shape or the model, in words."""

    @abstractmethod
    def contenders(self):
        """By name, a function that builds each.

        What it builds takes a case. It checks its own result, and gives calls on cold weights, or none to sit out.
        """

    @abstractmethod
    def facts(self, case):
        """What is stored beside the times. Each call moves at least `bytes`, and does `operations` on 8-bit values."""

    def times(self, case, calls):
        """The GPU rests between long calls, for about as long as they heat it."""
        microseconds = self.facts(case)["operations"] / 1.2e9
        return race(calls, rounds=_ROUNDS, rest=0.002 + 2e-6 * microseconds if microseconds > 50 else 0.0)

    def label(self, case):
        return ", ".join(filter(None, (self.suite, str(self.mode), self.subject, case.variant, f"M={case.m}")))


def gaussian(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, dtype=dtype, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(seed))


def operations(mode, multiplications):
    """The matrix units take twice as long over 16-bit values."""
    return 2 * multiplications * (2 if mode.activations in FLOATS else 1)


def tuned_kernels(choices):
    """The names of the GEMM kernels in a journal, which must all be tuned ones."""
    gemms = [choice.kernel for choice in choices if hasattr(choice.kernel, "accumulator")]
    if general := [kernel.name for kernel in gemms if not kernel.rank]:
        raise RuntimeError(f"it fell to {general[0]}")
    return list(dict.fromkeys(kernel.name for kernel in gemms))
