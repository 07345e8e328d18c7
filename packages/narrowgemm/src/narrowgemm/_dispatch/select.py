"""From a problem to a kernel and a config."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, cast

from ..backend.operands import Operand, dense_operand
from ..backend.problems import Problem
from ..backend.records import AnyKernel, Plan
from .registry import find_layout, kernels
from .settings import Settings
from .tables import best_config


@dataclass(frozen=True)
class Choice:
    """`problem` has its operands in the layouts that `kernel` takes."""

    kernel: Any
    config: Hashable
    problem: Any

    @cached_property
    def plan(self) -> Plan:
        plan: Plan = self.kernel.plan(self.problem, self.config)
        return plan


class Offer(NamedTuple):
    """A kernel's answer to a problem: its reason to decline, or None and the problem in its own layouts."""

    kernel: AnyKernel
    reason: str | None
    problem: Any = None


def _converted(operand: Operand, shape: Sequence[int], layouts: Sequence[str]) -> Operand | None:
    """The operand in the first of `layouts` that can hold it."""
    for layout in layouts if operand.format else ():
        assert operand.format is not None
        if find_layout(layout).rejects(operand.format, shape) is None:
            dense = dense_operand(operand.format, shape, layout)
            scale = operand.scale if operand.format.per_tensor else dense.scale
            return operand._replace(data=dense.data, scale=scale, layout=layout)
    return None


def _barred(kernel: AnyKernel, problem: Problem, settings: Settings, pinned: str | None) -> str | None:
    if pinned is not None:
        return None if kernel.name == pinned else f"{pinned} is pinned"
    if kernel.backend == settings.backend:
        return None
    if settings.backend is not None and problem.is_product:
        return f"back end {settings.backend!r} is forced"
    if kernel.backend == "reference" and problem.target.name is not None:
        return f"the target is {problem.target}, and a GPU's work never falls back to the CPU"
    return None


def _offer(kernel: AnyKernel, problem: Any, settings: Settings, pinned: str | None) -> Offer:
    if reason := _barred(kernel, problem, settings, pinned):
        return Offer(kernel, reason)
    for name, layouts in kernel.layouts_for(problem).items():
        given: Operand = getattr(problem, name)
        if given.layout not in layouts:
            converted = _converted(given, problem.logical_shape(name), layouts)
            if converted is None:
                reason = f"its layouts ({', '.join(layouts)}) cannot hold this {given.format or given.element}"
                return Offer(kernel, reason)
            problem = replace(problem, **{name: converted})
    return Offer(kernel, kernel.declines(problem), problem)


@lru_cache
def _of_kind(installed: tuple[AnyKernel, ...], kind: type, target: str | None) -> tuple[list[AnyKernel], ...]:
    """The kernels for a kind of problem: those that may run on the target, and the rest."""
    records = [kernel for kernel in installed if issubclass(kind, kernel.problem_type)]
    here = [kernel for kernel in records if kernel.target in (None, target)]
    return here, [kernel for kernel in records if kernel not in here]


def offers(problem: Problem, settings: Settings, *, by_rank: bool = False) -> Iterator[Offer]:
    """The answer of each kernel of the problem's kind, in order of preference. Each is asked only when it is reached.

    `by_rank` ignores the layouts that the operands are in now.
    """
    here, elsewhere = _of_kind(tuple(kernels()), cast(type, type(problem)), problem.target.name)
    pinned = (
        settings.kernel if settings.kernel and settings.kernel in [each.name for each in here + elsewhere] else None
    )
    deferred, forced = [], settings.backend
    for kernel in here:
        unforced, handicap = forced is not None and forced != kernel.backend, kernel.handicap(problem)
        if (unforced or handicap) and not by_rank:
            deferred.append(((unforced, handicap), kernel))
        else:
            yield _offer(kernel, problem, settings, pinned)
    for kernel in [kernel for _, kernel in sorted(deferred, key=lambda entry: entry[0])] + elsewhere:
        yield _offer(kernel, problem, settings, pinned)


def best_offer(problem: Problem, settings: Settings) -> Offer | None:
    return next((offer for offer in offers(problem, settings) if offer.reason is None), None)


def declined(problem: Problem, settings: Settings) -> dict[str, str]:
    """Why each kernel but the chosen one does not serve the problem."""
    reasons, best = {}, None
    for kernel, reason, adapted in offers(problem, settings):
        if reason is not None:
            reasons[kernel.name] = reason
        elif best is None:
            best = kernel
        elif kernel.handicap(problem) > best.handicap(problem):
            reasons[kernel.name] = f"it reads weights in layout {adapted.w.layout!r}; see prepare"
        else:
            reasons[kernel.name] = f"{best.name} is preferred"
    return {kernel.name: reasons[kernel.name] for kernel in kernels() if kernel.name in reasons}


def choose(problem: Problem, settings: Settings) -> Choice:
    offer = best_offer(problem, settings)
    if offer is None:
        if problem.target.unsupported:
            raise ValueError(problem.target.unsupported)
        forced = f" with back end {settings.backend!r}" if settings.backend else ""
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in declined(problem, settings).items())
        raise ValueError(f"no installed kernel serves this call on {problem.target}{forced}:{reasons}")
    pinned = settings.config if offer.kernel.name == settings.kernel else None
    return Choice(offer.kernel, best_config(offer.kernel, offer.problem) if pinned is None else pinned, offer.problem)
