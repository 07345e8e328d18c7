"""A GEMM on real tensors: validate, describe, choose, launch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as functional

from .._dispatch.memo import Memo, in_place, signature
from .._dispatch.memory import dense_strides, empty
from .._dispatch.replay import Replay, keyed, latest
from .._dispatch.running import check_runnable, run
from .._dispatch.select import Choice, choose
from .._dispatch.settings import Settings, current_settings
from .._tensor.qtensor import QTensor, in_layout
from ..backend.operands import View
from ..backend.problems import Epilogue, GemmProblem
from .aliasing import check_apart, check_distinct_elements
from .gemm_checks import Options, check_call
from .matrices import as_matrices, describe, fold, rows_are_independent

_TORCH_ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


class _Known(NamedTuple):
    choice: Choice
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    replay: Replay | None


_known: Memo[_Known] = Memo()


def _named(a: QTensor | torch.Tensor, w: QTensor, bias: torch.Tensor | None) -> dict[str, torch.Tensor]:
    if isinstance(a, QTensor):
        tensors = {"a": a.data, "a_scale": a.scale, "w": w.data, "w_scale": w.scale}
    else:
        tensors = {"a": a, "w": w.data, "w_scale": w.scale}
    if bias is not None:
        tensors["bias"] = bias
    return tensors


@dataclass(frozen=True)
class FoldedCall:
    """A call's tensors as batches of matrices. `out` is a temporary if the caller's cannot be so viewed."""

    a: QTensor | torch.Tensor
    w: QTensor
    bias: torch.Tensor | None
    out: torch.Tensor

    @staticmethod
    def of(a: QTensor | torch.Tensor, w: QTensor, bias: torch.Tensor | None, out: torch.Tensor) -> "FoldedCall":
        one_weight = math.prod(w.shape[:-2]) == 1
        leading = None if one_weight and rows_are_independent(a) else out.shape[:-2]
        return FoldedCall(
            as_matrices(a, leading) if isinstance(a, QTensor) else fold(a, leading),
            as_matrices(w, out.shape[:-2]),
            None if bias is None else fold(bias.unsqueeze(-2), out.shape[:-2])[:, 0],
            fold(out, leading),
        )

    def problem(self, options: Options, settings: Settings) -> GemmProblem:
        batch, m, n = self.out.shape
        return GemmProblem(
            target=settings.target_for(self.w.device),
            batch=batch,
            m=m,
            n=n,
            k=self.w.shape[-1],
            a=describe(self.a),
            w=describe(self.w),
            out=View.of(self.out),
            epilogue=Epilogue(None if self.bias is None else View.of(self.bias), options.activation),
            fast_accum=bool(options.fast_accum),
            batch_invariant=bool(options.batch_invariant),
        )

    def converted_for(self, problem: GemmProblem) -> "FoldedCall":
        a = in_layout(self.a, problem.a.layout) if isinstance(self.a, QTensor) else self.a
        return replace(self, a=a, w=in_layout(self.w, problem.w.layout))


def multiply(
    a: QTensor | torch.Tensor, w: QTensor, bias: torch.Tensor | None, out: torch.Tensor | None, options: Options
) -> torch.Tensor:
    settings, inputs = current_settings(), _named(a, w, bias)
    key = (signature(a), signature(w), signature(bias), signature(out), options, settings)
    known, allocates = _known.get(key), out is None
    if known:
        choice, shape, strides, dtype, _ = known
    else:
        shape, dtype = check_call(a, w, bias, out, options)
        strides = dense_strides(shape)
    if out is None:
        out = empty(w.data, shape, strides, dtype)
    elif out.numel():
        check_distinct_elements(out)
        check_apart(out, inputs)
    if known:
        run(choice, inputs, {"out": out}, settings)
    elif w.shape[-1] == 0 or out.numel() == 0:
        _fill_empty_sum(out, bias, options.activation)
    else:
        repeatable = _first_call(a, w, bias, out, options, settings)
        if repeatable is not None:
            known = _Known(repeatable, shape, strides, dtype, Replay.of(repeatable, inputs, out) if allocates else None)
            _known.remember(key, known)
    if known and known.replay:
        replay_key, guarded = keyed(a, w, bias, options)
        known.replay.guard(guarded)
        latest.remember(replay_key, known.replay)
    return out


@torch.no_grad()
def _fill_empty_sum(out: torch.Tensor, bias: torch.Tensor | None, activation: str | None) -> None:
    if bias is None:
        out.zero_()
    else:
        rows = bias.float() if bias.ndim == 1 else bias.float().unsqueeze(-2)
        out.copy_(_TORCH_ACTIVATIONS[activation](rows))


@torch.no_grad()
def _first_call(
    a: QTensor | torch.Tensor,
    w: QTensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    options: Options,
    settings: Settings,
) -> Choice | None:
    """Run the call. Returns the choice if the next like call can launch it on its own tensors."""
    call = FoldedCall.of(a, w, bias, out)
    choice = choose(call.problem(options, settings), settings)
    check_runnable(choice, out.device, settings)
    converted = call.converted_for(choice.problem)
    unconverted = converted.a is call.a and converted.w is call.w
    if not unconverted:
        choice = replace(choice, problem=converted.problem(options, settings))
    inputs = _named(converted.a, converted.w, converted.bias)
    run(choice, inputs, {"out": call.out}, settings)
    if call.out.data_ptr() != out.data_ptr():
        out.copy_(call.out.view(out.shape))
        return None
    return choice if unconverted and in_place(_named(a, w, bias), inputs) else None
