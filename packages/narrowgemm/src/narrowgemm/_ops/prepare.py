"""Repacking weights, once, for the fastest kernel on the current target."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch

from narrowgemm_formats import DoesNotFitError, Format
from narrowgemm_reference import Gate

from .._dispatch.registry import find_layout
from .._dispatch.select import offers
from .._dispatch.settings import Settings, current_settings
from .._tensor.dtypes import FLOATS, check_device, check_tensor
from .._tensor.experts import Experts
from .._tensor.qtensor import QTensor, in_layout, unwrapped
from ..backend.operands import Operand, View, dense_operand
from ..backend.problems import Epilogue, GemmProblem, TileScheduler
from . import arguments
from .gemm import INT8_K_LIMIT
from .matrices import NeedsCopyError, fold_operand
from .static_scales import static_scale

_TYPICAL_M = 256


def _typical_problem(
    w: QTensor, activations: Format | torch.dtype, gate: Gate | None, grouped: bool, settings: Settings
) -> GemmProblem:
    try:
        weight = fold_operand(w, w.shape[:-2])
    except NeedsCopyError:
        weight = fold_operand(w.map(torch.Tensor.contiguous), w.shape[:-2])
    batch, (n, k) = weight.data.shape[0], w.shape[-2:]
    rows, quantized = (1 if grouped else batch, _TYPICAL_M), isinstance(activations, Format)
    return GemmProblem(
        settings.target_for(w.device),
        *(batch, _TYPICAL_M, n, k),
        a=dense_operand(activations, (*rows, k)) if quantized else Operand(View.dense(activations, (*rows, k))),  # type: ignore[arg-type]
        w=weight,
        out=View.dense(torch.bfloat16 if quantized else activations, (*rows, n // 2 if gate else n)),  # type: ignore[arg-type]
        epilogue=Epilogue(gate=gate),
        scheduler=TileScheduler(offsets=View.dense(torch.int32, (batch,), ()) if grouped else None),
    )


def prepare(
    w: QTensor | torch.Tensor,
    *,
    activations: Format | str | torch.dtype,
    gate: Gate | None = None,
    grouped: bool = False,
) -> QTensor:
    """`w` in the layout of the fastest kernel for these activations, a format or a float dtype.

    Give the `gate` that `gemm` will get, and `grouped` if it will get `offsets` or `counts`. With no target, or done
    twice, it changes nothing. Afterwards `data` and `scale` are opaque.
    """
    weight: QTensor = unwrapped(w)
    arguments.check_weight("w", weight)
    if len(weight.shape) < 2:
        raise ValueError(f"w has shape {list(weight.shape)}; use [N, K] or [..., N, K]")
    if gate is not None:
        arguments.check_gate(gate)
        gate.columns(weight.shape[-2])
    activations, settings = arguments.checked_activations(activations), current_settings()
    weight = weight if weight._history is None else replace(weight, _history=None)
    if settings.target_for(weight.device).name is None or 0 in weight.shape:
        return weight
    problem = _typical_problem(weight, activations, gate, grouped, settings)
    for kernel, reason, _ in offers(problem, settings, by_rank=True):
        if reason is not None:
            continue
        layouts = kernel.layouts_for(problem)["w"]
        if weight.layout != "plain" and weight.layout in layouts:
            return weight
        layout = next(name for name in layouts if not find_layout(name).rejects(weight.format, weight.shape))
        try:
            return in_layout(weight, layout)
        except DoesNotFitError as misfit:
            warnings.warn(f"{weight!r} takes an exact but slower kernel than {kernel.name}: {misfit}", stacklevel=2)
    return weight


def check_expert_weights(gate_up: QTensor, down: QTensor, activations: Format | torch.dtype) -> None:
    arguments.check_weight("gate_up", gate_up)
    arguments.check_weight("down", down)
    arguments.check_stacks(gate_up, down)
    for name, w in (("gate_up", gate_up), ("down", down)):
        if w.multiplier is not None or (w.hadamard is not None and not isinstance(activations, Format)):
            raise ValueError(
                f"{name} was quantized with a transform that moe cannot apply to {activations} activations; "
                "use no multiplier, and hadamard only with quantized activations"
            )
        if isinstance(activations, Format):
            activations.data_shape(w.shape)
            if activations.element == w.format.element == "int8" and w.shape[-1] >= INT8_K_LIMIT:
                raise ValueError(f"{name} has a K of {w.shape[-1]}, and int8 pairs need K below {INT8_K_LIMIT}")


def _checked_bias(name: str, bias: torch.Tensor | None, w: QTensor) -> torch.Tensor | None:
    if bias is None:
        return None
    check_tensor(name, bias, FLOATS)
    check_device(name, bias, "the weights", w.device)
    if bias.shape != w.shape[:-1]:
        raise ValueError(f"{name} has shape {list(bias.shape)}; use {list(w.shape[:-1])}")
    return bias.detach()


def checked_input_scales(
    scales: Sequence[torch.Tensor | float] | torch.Tensor | None,
    activations: Format | torch.dtype,
    device: torch.device,
) -> tuple[torch.Tensor, torch.Tensor] | None:
    format = activations if isinstance(activations, Format) else None
    static = format is not None and (format.global_scale or (format.per_tensor and format.scale == "float32"))
    if format is not None and (scales is None if static else format.block[0] != 1):
        raise ValueError(
            f"activations is {format}, whose dynamic scale would mix tokens; use a scale per row or per group"
            + ", or give input_scales, one for each GEMM" * static
        )
    if scales is None:
        return None
    if not static:
        raise ValueError(f"input_scales was given, but activations is {activations}; use a format such as fp8_tensor")
    if not isinstance(scales, Sequence | torch.Tensor) or getattr(scales, "ndim", 1) == 0 or len(scales) != 2:
        raise ValueError(f"input_scales is {scales!r}; use two, one for each GEMM")
    first, second = (scale.to(device) if isinstance(scale, torch.Tensor) else scale for scale in scales)
    one_number = Format.of("fp8_tensor")
    return static_scale(first, one_number, (1, 1), device), static_scale(second, one_number, (1, 1), device)


def prepare_experts(
    gate_up: QTensor | torch.Tensor,
    down: QTensor | torch.Tensor,
    *,
    activations: Format | str | torch.dtype,
    gate: Gate,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    input_scales: Sequence[torch.Tensor | float] | torch.Tensor | None = None,
) -> Experts:
    """The weights `[E, 2I, H]` and `[E, H, I]` of a mixture-of-experts layer, repacked for `moe` on the current target.

    `activations` is a format or a float dtype. A tensor scale must be static: `input_scales` has one for each GEMM.
    """
    first, second, activations = unwrapped(gate_up), unwrapped(down), arguments.checked_activations(activations)
    arguments.check_gate(gate)
    check_expert_weights(first, second, activations)
    biases = _checked_bias("gate_up_bias", gate_up_bias, first), _checked_bias("down_bias", down_bias, second)
    scales = checked_input_scales(input_scales, activations, first.device)
    first = prepare(first, activations=activations, gate=gate, grouped=True)
    return Experts(first, prepare(second, activations=activations, grouped=True), activations, gate, *biases, scales)
