"""Making a model's quantized layers from a checkpoint that has the model's names, one layer at a time."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from narrowgemm_formats import Format

from ..nn import Scheme
from ..nn._module import QuantizedModule
from ..nn._replace import oriented, replacement, replacement_fault, weight_names
from ..nn._stacked import routers
from ..nn._weight import decoded, quantize_weight
from .checkpoint import Checkpoint
from .fitting import module_of, tensor_fault
from .rows import common_format, in_format
from .weights import Weight, value_of

Modules = Mapping[str, torch.nn.Module]
Device = torch.device | str | int


def expand_routers(checkpoint: Checkpoint, modules: Modules) -> None:
    """A router that is no Linear holds floats, even if the checkpoint's writer saw a Linear there and quantized it."""
    for name in routers(modules):
        if f"{name}.weight" in checkpoint.weights and not weight_names(modules[name]):
            try:
                weight = checkpoint.weights.pop(f"{name}.weight").read()
            except ValueError as error:
                raise ValueError(f"layer {name!r}: {error}") from None
            checkpoint.tensors[f"{name}.weight"] = decoded(weight.values, torch.float32)


def stored_layers(checkpoint: Checkpoint, modules: Modules) -> list[str]:
    """The modules of which the checkpoint quantizes a parameter."""
    return [name for name in dict.fromkeys(map(module_of, checkpoint.weights)) if name and name in modules]


def _biases(name: str, old: torch.nn.Module, checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    keys = ["bias" if weight == "weight" else f"{weight}_bias" for weight in weight_names(old)]
    stored = [key for key in keys if f"{name}.{key}" in checkpoint.tensors]
    return {key: value_of(checkpoint.tensors.pop(f"{name}.{key}")) for key in stored}


def _scheme(weight: Weight, old: torch.nn.Module, format: Format) -> Scheme:
    """A bare QTensor keeps the activations of the layer that it replaces."""
    scheme = weight.scheme or (old.scheme if isinstance(old, QuantizedModule) else Scheme(None, format))
    rounding = scheme.weight_rounding if weight.scheme else None
    scheme = replace(scheme, weights=format, weight_rounding=rounding)
    if len(weight.values.shape) == 2 or scheme.activations is None:
        return scheme
    activations = Format.of(scheme.activations)
    if scheme.input_scale is None:  # a dynamic scale of experts never spans tokens
        activations = replace(activations, block=(1, activations.block[1]))
    return replace(scheme, activations=activations, activation_rounding=None)


def stored_layer(name: str, modules: Modules, checkpoint: Checkpoint, device: Device) -> QuantizedModule:
    """Takes a quantized layer out of the checkpoint. It quantizes its activations as the checkpoint declares."""
    old = modules[name]
    keys = weight_names(old)
    stored = {key: checkpoint.weights.pop(f"{name}.{key}") for key in keys if f"{name}.{key}" in checkpoint.weights}
    tensors: dict[str, Any] = _biases(name, old, checkpoint)
    if not stored:
        raise ValueError(f"it is quantized in the checkpoint, but the model has a {type(old).__name__} there")
    if missing := [key for key in keys if key not in stored]:
        raise ValueError(f"its {missing[0]} is missing or unquantized, but a layer is quantized as a whole")
    if fault := replacement_fault(name, modules):
        raise ValueError(fault)
    if checkpoint.by_name and keys == ("weight",) and oriented(old, held := getattr(old, keys[0])) is not held:
        raise ValueError(f"it was converted without its model, as if this {type(old).__name__} were a Linear")
    weights = [stored[key].read() for key in keys]
    format = common_format(weights)
    tensors |= {key: in_format(weight.values, format).to(device) for key, weight in zip(keys, weights, strict=True)}
    if scales := [weight.input_scale for weight in weights if weight.input_scale is not None]:
        tensors["input_scale" if len(keys) == 1 else "input_scales"] = torch.cat(scales)
    return replacement(old, _scheme(weights[0], old, format), tensors)


def finite_weight(values: torch.Tensor) -> torch.Tensor:
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise ValueError("its weight holds a NaN or an infinity")
    return values


def planned_layer(
    name: str, modules: Modules, scheme: Scheme, checkpoint: Checkpoint, device: Device
) -> QuantizedModule:
    """Takes a float layer out of the checkpoint and quantizes it on `device`, as `quantize_model` would."""
    old = modules[name]
    tensors: dict[str, Any] = _biases(name, old, checkpoint)
    for key in weight_names(old):
        if f"{name}.{key}" not in checkpoint.tensors:
            raise ValueError(f"its {key} is not in the checkpoint, so the plan must leave it alone")
        values, held = value_of(checkpoint.tensors.pop(f"{name}.{key}")), getattr(old, key)
        if fault := tensor_fault(key, values, held):
            raise ValueError(fault)
        tensors[key] = quantize_weight(oriented(old, finite_weight(values.to(device, held.dtype))), scheme)
    return replacement(old, scheme, tensors)


def calibration_faults(schemes: Mapping[str, Scheme]) -> list[str]:
    advice = "calibrating runs the model, so use quantize_model"
    return [
        f"layer {name!r}: {advice}{', or give input_scale a number' * (scheme.smoothing is None)}"
        for name, scheme in schemes.items()
        if scheme.needs_calibration
    ]
