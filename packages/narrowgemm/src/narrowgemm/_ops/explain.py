"""What a call would do with the same arguments, and why."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from narrowgemm_formats import Format

from .._dispatch.program import Program, Step
from .._dispatch.select import declined
from .._dispatch.settings import current_settings
from .._tensor.experts import Experts
from .._tensor.qtensor import QTensor
from ..backend.records import GemmKernel
from .gemm import GemmCall, copied_to_canonical, copied_to_fold, gemm_call
from .library import Call, program_of
from .moe import MoeCall, moe_call, with_plain_rows
from .quantize import QuantizeCall, copied_to_dense, quantize_call


@dataclass(frozen=True)
class Explanation:
    """`converts` maps "a" or "w" to the layout that it is converted to on every call.

    For `moe` the fields are its first GEMM's, and `steps` has every kernel in order.
    """

    kernel: str
    backend: str
    target: str | None
    config: Hashable = None
    accumulator: str = "float32"
    converts: Mapping[str, str] = field(default_factory=dict)
    declined: Mapping[str, str] = field(default_factory=dict)
    steps: tuple["Explanation", ...] = ()
    _program: Program | None = field(default=None, repr=False, compare=False)

    @property
    def scratch_bytes(self) -> int:
        """What the call allocates beside its results. Asking imports the kernels' compilers."""
        if self._program is None:
            return 0
        temporaries = sum(math.prod(view.shape) * view.dtype.itemsize for view in self._program.temporaries.values())
        return temporaries + sum(sum(step.choice.plan.scratch.values()) for step in self._program.steps)

    def __str__(self) -> str:
        if self.steps:
            return "\n".join(map(str, self.steps))
        lines = [f"{self.kernel} on {self.target or 'the CPU'}, accumulator {self.accumulator}"]
        lines += [] if self.config is None else [f"  config: {self.config}"]
        lines += [f"  converts {name} to layout {layout!r} on every call" for name, layout in self.converts.items()]
        lines += [f"  not {name}: {reason}" for name, reason in self.declined.items()]
        return "\n".join(lines)


def _of_step(step: Step, program: Program) -> Explanation:
    kernel, config, problem = step.choice.kernel, step.choice.config, step.choice.problem
    layouts = {name: getattr(problem, name).layout for name in kernel.layouts_for(step.given)}
    return Explanation(
        kernel=kernel.name,
        backend=kernel.backend,
        target=problem.target.name,
        config=config,
        accumulator=kernel.accumulator(problem, config) if isinstance(kernel, GemmKernel) else "float32",
        converts={name: layout for name, layout in layouts.items() if getattr(step.given, name).layout != layout},
        declined=declined(step.given, program.settings),
    )


def _after_copies(call: Call) -> Call:
    """The call that reaches a kernel, for one whose tensors must be copied first."""
    if isinstance(call, GemmCall):
        return copied_to_canonical(copied_to_fold(call)) if call.batch_invariant else copied_to_fold(call)
    assert isinstance(call, MoeCall | QuantizeCall)
    return with_plain_rows(call) if isinstance(call, MoeCall) else copied_to_dense(call)


def explain(a: QTensor | torch.Tensor, w: Any, *routing: torch.Tensor, **options: Any) -> Explanation:
    """The kernel and config that `gemm` would choose for these arguments, and why each other kernel declined.

    Given experts or a format in place of a weight, it explains `moe` or `quantize`.
    """
    record: Any = moe_call if isinstance(w, Experts) else quantize_call if isinstance(w, Format | str) else gemm_call
    call, settings = record(a, w, *routing, **options), current_settings()
    program = program_of(call, a.device, settings)
    if not program.steps:
        program = program_of(_after_copies(call), a.device, settings)
    if not program.steps:
        return Explanation("empty", "none", settings.target_for(a.device).name)
    steps = tuple(_of_step(step, program) for step in program.steps)
    main = next((ours for ours, step in zip(steps, program.steps, strict=True) if step.given.is_product), steps[0])
    return replace(main, steps=steps if len(steps) > 1 else (), _program=program)
