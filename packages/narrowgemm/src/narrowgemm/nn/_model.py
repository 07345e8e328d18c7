"""Replacing a model's linear layers."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from narrowgemm_formats import Format

from .._ops.quantize import quantize
from .._tensor.dtypes import FLOATS
from ._linear import Linear, layer_options
from ._plan import Plan, match_plan, read_plan, refuse, shape_fault
from ._scheme import CALIBRATED, Scheme

Model = TypeVar("Model", bound=torch.nn.Module)


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; use a torch.nn.Module")
    if isinstance(model, torch.nn.Linear):
        raise TypeError("model is one Linear, which cannot be replaced in place; wrap it in torch.nn.Sequential")


def replacement_fault(name: str, modules: Mapping[str, torch.nn.Module]) -> str | None:
    """Why putting a quantized layer in this one's place would change more than the product, if so."""
    layer = modules[name]
    if isinstance(modules[name.rpartition(".")[0]], torch.nn.MultiheadAttention):
        return "MultiheadAttention reads its weight without calling it"
    if type(layer).forward not in (torch.nn.Linear.forward, Linear.forward) or "forward" in vars(layer):
        return f"this {type(layer).__name__} has a forward of its own, which would be lost"
    if layer._forward_hooks or layer._forward_pre_hooks:
        return "it has forward hooks, which would be lost"
    return None


def _fault(name: str, modules: Mapping[str, torch.nn.Module], scheme: Scheme) -> str | None:
    layer = modules[name]
    if not isinstance(layer, torch.nn.Linear):
        return "it is already quantized"
    weight = layer.weight
    if type(weight) not in (torch.Tensor, torch.nn.Parameter):
        return f"its weight is a {type(weight).__name__}, not an ordinary tensor"
    if weight.is_meta:
        return "its weight is on the meta device; load the weights first"
    if layer.bias is not None and layer.bias.dtype not in FLOATS and weight.dtype in FLOATS:
        return f"its bias is {layer.bias.dtype}"
    fault = replacement_fault(name, modules) or shape_fault(scheme, weight.shape, weight.dtype)
    return fault or (None if weight.isfinite().all() else "its weight holds a NaN or an infinity")


def _checked_schemes(model: torch.nn.Module, plan: Plan) -> dict[str, Scheme]:
    check_model(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = [name for name, module in modules.items() if name and isinstance(module, torch.nn.Linear | Linear)]
    others = {name: f"of class {type(module).__name__}" for name, module in modules.items() if name}
    schemes, faults, overruled = match_plan(read_plan(plan), layers, others)
    for message in overruled:
        warnings.warn(message, stacklevel=3)
    first_names: dict[torch.nn.Module, str] = {}
    for name, scheme in schemes.items():
        first = first_names.setdefault(modules[name], name)
        if schemes[first] != scheme:
            faults.append(f"layer {name!r}: it is the same module as {first!r}, but the plan treats them differently")
        elif scheme is not None and (fault := _fault(name, modules, scheme)):
            faults.append(f"layer {name!r}: {fault}")
    refuse("nothing was quantized (a plan entry of None leaves a layer alone)", faults)
    return {name: scheme for name, scheme in schemes.items() if scheme is not None}


def _calibrated_scales(
    model: Model, schemes: Mapping[str, Scheme], calibrate: Callable[[Model], object] | None
) -> dict[str, float]:
    """For each layer that asks, the dynamic scale of the largest input that it sees."""
    wanted = {name: scheme for name, scheme in schemes.items() if scheme.input_scale == CALIBRATED}
    if bool(wanted) != (calibrate is not None):
        raise ValueError(f"calibrate and a plan entry with input_scale={CALIBRATED!r} need each other; give both")
    if calibrate is None:
        return {}
    maxima: dict[str, torch.Tensor] = {}

    def observe(name: str, _: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        (x,) = (*arguments, *keywords.values())
        if x.numel():
            largest = x.abs().amax().float()
            maxima[name] = torch.maximum(maxima.get(name, largest), largest)

    with ExitStack() as hooks, torch.no_grad():
        for name in wanted:
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(observe, name), with_kwargs=True))
        calibrate(model)
    faults = [f"layer {name!r}: calibrate never called it" for name in wanted if name not in maxima]
    faults += [f"layer {name!r}: its input held a NaN or an infinity" for name, x in maxima.items() if not x.isfinite()]
    refuse("nothing was quantized", faults)
    return {
        name: float(quantize(maxima[name].expand(2), Format.of(scheme.activations or "")).scale)
        for name, scheme in wanted.items()
    }


def quantize_model(
    model: Model, plan: Plan, *, calibrate: Callable[[Model], object] | None = None, progress: bool | None = None
) -> Model:
    """Replace `model`'s `torch.nn.Linear` layers in place, and return it.

    `plan` maps glob patterns on module names to None, an (activations, weights) pair or a `Scheme`; the first match
    wins. Every fault is reported before anything changes. `calibrate(model)` runs sample inputs, for schemes whose
    `input_scale` is "calibrated". By default the progress bar shows only on a terminal.
    """
    schemes = _checked_schemes(model, plan)
    scales = _calibrated_scales(model, schemes, calibrate)
    names_of: dict[int, list[str]] = {}
    for name in schemes:
        names_of.setdefault(id(model.get_submodule(name)), []).append(name)
    disable = None if progress is None else not progress
    for names in tqdm(names_of.values(), "Quantizing", unit="layer", disable=disable):
        old: Any = model.get_submodule(names[0])  # one at a time, so that each float weight is freed as it goes
        scheme = schemes[names[0]]
        static: Any = scales.get(names[0], scheme.input_scale)
        weight = quantize(old.weight.detach(), scheme.weights, rounding=scheme.weight_rounding)
        new = Linear(weight, old.bias, **layer_options(scheme, static)).train(old.training)
        if old.bias is None:
            new.to(old.weight.dtype)
        for name in names:
            model.set_submodule(name, new)
    return model
