"""From a problem to a kernel and a config."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from narrowgemm_formats import Format

from .._dtypes import STORAGE
from .problems import GemmProblem, Operand, Problem, View, scale_broadcast
from .records import AnyKernel, GemmKernel, Plan, QuantizeKernel
from .registry import find_layout, kernels
from .settings import Settings
from .tables import best_config


@dataclass(frozen=True)
class Choice:
    """`problem` has its operands in the layouts that `kernel` takes."""

    kernel: AnyKernel
    config: Hashable
    problem: Any
    declined: Mapping[str, str]

    @cached_property
    def plan(self) -> Plan:
        return self.kernel.plan(self.problem, self.config)


def dense_operand(format: Format, shape: Sequence[int], layout: str = "plain") -> Operand:
    """A freshly allocated quantized tensor of logical shape [batch, rows, k]."""
    data, scale = find_layout(layout).stored_shapes(format, shape)
    scale = scale or ((1, 1, 1) if format.per_tensor else format.scale_shape(shape))
    scale_view = View.dense(STORAGE[format.scale], scale, scale_broadcast(format))
    return Operand(View.dense(STORAGE[format.element], data), scale_view, format, layout)


def _converted(operand: Operand, rows: int, k: int, layouts: Sequence[str]) -> Operand:
    """The operand as it is if `layouts` has its own, else in the first of them that can hold it."""
    if operand.layout in layouts or operand.format is None or operand.scale is None:
        return operand
    shape = (operand.data.shape[0], rows, k)
    for layout in layouts:
        if find_layout(layout).rejects(operand.format, shape) is None:
            dense = dense_operand(operand.format, shape, layout)
            if operand.format.per_tensor:
                return dense._replace(scale=View.dense(operand.scale.dtype, operand.scale.shape, (0, 1, 2)))
            return dense
    return operand


def _adapted(kernel: AnyKernel, problem: Any) -> tuple[Any, str | None]:
    """The problem in the kernel's layouts, and the kernel's reason to reject it."""
    if isinstance(kernel, QuantizeKernel):
        _, rows, k = problem.x.shape
        problem = replace(problem, out=_converted(problem.out, rows, k, kernel.layouts))
        wanted = [(problem.out, kernel.layouts)]
    else:
        a = _converted(problem.a, problem.m, problem.k, kernel.activation_layouts)
        w = _converted(problem.w, problem.n, problem.k, kernel.weight_layouts)
        problem = replace(problem, a=a, w=w)
        wanted = [(a, kernel.activation_layouts), (w, kernel.weight_layouts)]
    for operand, layouts in wanted:
        if operand.layout not in layouts:
            return problem, f"its layouts ({', '.join(layouts)}) cannot hold this {operand.format or operand.element}"
    return problem, kernel.rejects(problem)


def _barred(kernel: AnyKernel, problem: Problem, settings: Settings, pinned: str | None) -> str | None:
    if pinned is not None:
        return None if kernel.name == pinned else f"{pinned} is pinned"
    if kernel.backend == settings.backend:
        return None
    if settings.backend is not None and isinstance(problem, GemmProblem):
        return f"back end {settings.backend!r} is forced"
    if kernel.backend == "reference" and problem.target is not None:
        return f"the target is {problem.target}, and a GPU's work never falls back to the CPU"
    return None


def candidates(problem: Problem, settings: Settings) -> tuple[list[tuple[AnyKernel, Any]], dict[str, str]]:
    """The kernels that accept a problem, highest rank first, and the others' reasons."""
    kind = GemmKernel if isinstance(problem, GemmProblem) else QuantizeKernel
    records = [kernel for kernel in kernels() if isinstance(kernel, kind)]
    pinned = settings.kernel if any(kernel.name == settings.kernel for kernel in records) else None
    accepting, declined = [], {}
    for kernel in records:
        reason = _barred(kernel, problem, settings, pinned)
        adapted, reason = (None, reason) if reason else _adapted(kernel, problem)
        if reason is None:
            accepting.append((kernel, adapted))
        else:
            declined[kernel.name] = reason
    return accepting, declined


def _handicap(kernel: AnyKernel, problem: Problem, settings: Settings) -> int:
    """Repacking a weight on every call costs more than a tuned kernel saves, and unpacking never fails."""
    if isinstance(kernel, GemmKernel) and isinstance(problem, GemmProblem):
        if problem.w.layout in kernel.weight_layouts:
            return 0
        return 1 if "plain" in kernel.weight_layouts else 2
    return int(settings.backend not in (None, kernel.backend))


@lru_cache(maxsize=4096)
def choose(problem: Problem, settings: Settings) -> Choice:
    accepting, declined = candidates(problem, settings)
    if not accepting:
        forced = f" with back end {settings.backend!r}" if settings.backend else ""
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in declined.items())
        raise ValueError(f"no installed kernel serves this call on {problem.target or 'the CPU'}{forced}:{reasons}")
    kernel, adapted = min(accepting, key=lambda entry: _handicap(entry[0], problem, settings))
    for other, _ in accepting:
        if isinstance(other, GemmKernel) and _handicap(other, problem, settings) > _handicap(kernel, problem, settings):
            declined[other.name] = f"it reads weights in layout {other.weight_layouts[0]!r}; see prepare"
        elif other is not kernel:
            declined[other.name] = f"{kernel.name} is preferred"
    pinned_config = settings.config if kernel.name == settings.kernel else None
    return Choice(kernel, best_config(kernel, adapted) if pinned_config is None else pinned_config, adapted, declined)
