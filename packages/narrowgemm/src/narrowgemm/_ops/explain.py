"""What `gemm` would do with the same arguments, and why."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch

from .._dispatch.select import choose, declined
from .._dispatch.settings import current_settings
from .._tensor.qtensor import QTensor
from ..backend.records import GemmKernel
from .gemm import FoldedCall
from .gemm_checks import Options, check_call, check_types


@dataclass(frozen=True)
class Explanation:
    """`converts` maps "a" or "w" to the layout that it is converted to on every call."""

    kernel: str
    backend: str
    target: str | None
    config: Hashable = None
    accumulator: str = "float32"
    converts: Mapping[str, str] = field(default_factory=dict)
    declined: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"{self.kernel} on {self.target or 'the CPU'}, accumulator {self.accumulator}"]
        lines += [] if self.config is None else [f"  config: {self.config}"]
        lines += [f"  converts {name} to layout {layout!r} on every call" for name, layout in self.converts.items()]
        lines += [f"  not {name}: {reason}" for name, reason in self.declined.items()]
        return "\n".join(lines)


def explain(
    a: QTensor | torch.Tensor,
    w: QTensor,
    *,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> Explanation:
    """The kernel and config that `gemm` would choose, and why each other kernel declined."""
    options, settings = Options(activation, out_dtype, fast_accum, batch_invariant), current_settings()
    check_types(a, w, bias, out, options)
    shape, dtype = check_call(a, w, bias, out, options)
    if 0 in (*shape, w.shape[-1]):
        return Explanation("empty", "none", settings.target_for(w.device).name)
    out = torch.empty(shape, dtype=dtype, device="meta") if out is None else out
    given = FoldedCall.of(a, w, bias, out).problem(options, settings)
    choice = choose(given, settings)
    kernel, problem = choice.kernel, choice.problem
    assert isinstance(kernel, GemmKernel)
    layouts = {"a": (given.a.layout, problem.a.layout), "w": (given.w.layout, problem.w.layout)}
    return Explanation(
        kernel=kernel.name,
        backend=kernel.backend,
        target=problem.target.name,
        config=choice.config,
        accumulator=kernel.accumulator(problem, choice.config),
        converts={name: wanted for name, (held, wanted) in layouts.items() if held != wanted},
        declined=declined(given, settings),
    )
