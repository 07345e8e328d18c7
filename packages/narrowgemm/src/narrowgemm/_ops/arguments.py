"""Operands and gates as the flat tensors and options that an op takes, and back."""

from collections.abc import Sequence
from typing import Any

import torch

from narrowgemm_formats import Format
from narrowgemm_reference import Gate

from .._tensor.dtypes import FLOATS, check_device, check_tensor, either
from .._tensor.qtensor import QTensor
from .library import Options, Tensors

GATE_SCHEMA = "str? gate, float alpha, float beta, float? limit, bool interleaved"


def part_names(operand: str) -> tuple[str, ...]:
    return operand, f"{operand}_scale", f"{operand}_zero_point", f"{operand}_global_scale"


def operand_schema(operand: str) -> str:
    return f"str? {operand}_format, str {operand}_layout, SymInt[]? {operand}_shape"


def parts_of(value: QTensor | torch.Tensor) -> Tensors:
    if isinstance(value, QTensor):
        return value.data, value.scale, value.zero_point, value.global_scale
    return value, None, None, None


def options_of(value: QTensor | torch.Tensor) -> Options:
    return (value.format.name, value.layout, value._shape) if isinstance(value, QTensor) else (None, "plain", None)


def operand_from(parts: Sequence[Any], options: Options) -> Any:
    """A QTensor's constructor checks nothing, so its parts are checked here, before any kernel reads them."""
    (data, scale, zero_point, global_scale), (format, layout, shape) = parts, options
    if format is None:
        return data
    return QTensor.from_parts(
        data, scale, format, layout=layout, shape=shape, zero_point=zero_point, global_scale=global_scale
    )


def gate_options(gate: Gate | None) -> Options:
    if gate is None:
        return None, 1.0, 0.0, None, False  # literals, since torch.compile would make a global's floats symbolic
    check_gate(gate)
    return gate.activation, gate.alpha, gate.beta, gate.limit, gate.interleaved


def gate_from(options: Options) -> Gate | None:
    activation, alpha, beta, limit, interleaved = options
    return (
        None if activation is None else Gate(activation, alpha=alpha, beta=beta, limit=limit, interleaved=interleaved)
    )


def check_gate(gate: object) -> None:
    if not isinstance(gate, Gate):
        raise TypeError(f"gate is {gate!r}; use a Gate, such as Gate('silu')")


def check_weight(name: str, w: object) -> None:
    if not isinstance(w, QTensor):
        raise TypeError(f"{name} is a {type(w).__name__}; use a QTensor, from quantize or QTensor.from_parts")


def check_stacks(gate_up: QTensor, down: QTensor) -> None:
    check_device("down", down.data, "gate_up", gate_up.device)
    if len(down.shape) != 3 or tuple(gate_up.shape) != (down.shape[0], 2 * down.shape[2], down.shape[1]):
        raise ValueError(
            f"gate_up has shape {list(gate_up.shape)} and down has {list(down.shape)}; use [E, 2I, H] and [E, H, I]"
        )


def checked_activations(activations: Format | str | torch.dtype) -> Format | torch.dtype:
    if isinstance(activations, torch.dtype) and activations in FLOATS:
        return activations
    if not isinstance(activations, Format | str):
        raise TypeError(f"activations is {activations}; use a format, or {either(FLOATS)}")
    if f"torch.{activations}" in map(str, FLOATS):
        raise ValueError(f"activations is the text {activations!r}; for floats, use torch.{activations}")
    format = Format.of(activations)
    check_activation_format(format)
    return format


def check_activation_format(format: Format) -> None:
    if format.zero_point:
        raise ValueError(f"the activations are {format}, but zero points are for weights; use a symmetric format")


def checked_index(name: str, index: torch.Tensor | None) -> torch.Tensor | None:
    """Ids, offsets or counts, dense as the kernels read them."""
    if index is None:
        return None
    check_tensor(name, index, (torch.int32, torch.int64))
    return index.contiguous()


def check_transforms_agree(hadamard: int | None, multiplied: bool, w: QTensor) -> None:
    """Given what the activations went through. Theirs alone are no fault: the weight may have come transformed."""
    if w.hadamard is not None and hadamard != w.hadamard:
        raise ValueError(
            f"w was rotated with hadamard={w.hadamard}, but the activations with {hadamard}; "
            f"quantize them with hadamard={w.hadamard}"
        )
    if w.multiplier is not None and not multiplied:
        raise ValueError(
            "w was quantized with a multiplier, but the activations with none; quantize them with its reciprocal"
        )
