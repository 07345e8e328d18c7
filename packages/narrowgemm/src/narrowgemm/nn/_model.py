"""Quantizing a model's layers by a plan."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from .._tensor.dtypes import FLOATS
from ..integrations._libraries import integrations_in_use
from ._calibrate import smoothing_factors, static_scales
from ._module import QuantizedModule
from ._parameter import QuantizedWeight
from ._plan import Plan, match_plan, read_plan, refuse, shape_fault
from ._replace import (
    adapters,
    bias_name,
    check_model,
    experts_fault,
    install,
    oriented,
    replacement,
    replacement_fault,
    weight_names,
)
from ._scheme import CALIBRATED, Scheme
from ._stacked import is_stacked, routers
from ._weight import quantize_weight

Model = TypeVar("Model", bound=torch.nn.Module)

_NOTHING_QUANTIZED = "nothing was quantized (a plan entry of None leaves a layer alone)"
_MOST_NAMED = 12


def _fault(name: str, modules: Mapping[str, torch.nn.Module], scheme: Scheme, needs_values: bool) -> str | None:
    layer = modules[name]
    if isinstance(layer, QuantizedModule):
        return "it is already quantized"
    weights = [getattr(layer, attribute) for attribute in weight_names(layer)]
    for weight in weights:
        if type(weight) not in (torch.Tensor, torch.nn.Parameter):
            return f"its weight is a {type(weight).__name__}, not an ordinary tensor"
    if fault := replacement_fault(name, modules) or (experts_fault(scheme) if is_stacked(layer) else None):
        return fault
    for weight in weights:
        if fault := shape_fault(scheme, oriented(layer, weight).shape, weight.dtype):
            return fault
        if needs_values and weight.is_meta:
            return "its weight is on the meta device; load the weights first"
        if needs_values and weight.numel() and not torch.stack(weight.detach().aminmax()).isfinite().all():
            return "its weight holds a NaN or an infinity"
    bias = getattr(layer, "bias", None)
    return f"its bias is {bias.dtype}" if bias is not None and bias.dtype not in FLOATS else None


def planned_schemes(model: torch.nn.Module, plan: Plan, *, needs_values: bool = False) -> dict[str, Scheme]:
    """The scheme of each layer that `plan` quantizes. One error lists every fault."""
    check_model(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = [name for name, module in modules.items() if name and weight_names(module)]
    # peft wraps a layer as its `base_layer`, and "*.experts.*" is the usual pattern for separate experts.
    unwrapped = {name: name.replace(".base_layer", "") for name in layers}
    aliases = {name: [alias] + [f"{alias}."] * is_stacked(modules[name]) for name, alias in unwrapped.items()}
    others = {name: f"of class {type(module).__name__}" for name, module in modules.items() if name}
    schemes, faults, overruled = match_plan(
        read_plan(plan), layers, others, routers(modules) | adapters(modules), aliases
    )
    for message in overruled:
        warnings.warn(message, stacklevel=3)
    first_names: dict[torch.nn.Module, str] = {}
    for name, scheme in schemes.items():
        first = first_names.setdefault(modules[name], name)
        if schemes[first] != scheme:
            faults.append(f"layer {name!r}: it is the same module as {first!r}, but the plan treats them differently")
        elif scheme is not None and (fault := _fault(name, modules, scheme, needs_values)):
            faults.append(f"layer {name!r}: {fault}")
    refuse(_NOTHING_QUANTIZED, faults)
    return {name: scheme for name, scheme in schemes.items() if scheme is not None}


def summary(model: torch.nn.Module) -> str:
    """What share of the weights is quantized, and which matrices are not, largest first, with `*` for an index."""
    quantized, small, floats = 0, 0, Counter[str]()
    for name, parameter in model.named_parameters():
        if isinstance(parameter, QuantizedWeight):
            quantized += parameter.numel()
        elif torch.nn.parameter.is_lazy(parameter):
            continue
        elif parameter.ndim < 2:
            small += parameter.numel()
        else:
            *path, last = name.removesuffix(".weight").split(".")
            floats[".".join([*("*" if part.isdecimal() else part for part in path), last])] += parameter.numel()
    total = max(quantized + small + floats.total(), 1)
    left = [f"{name} ({count / total:.1%})" for name, count in floats.most_common(_MOST_NAMED)]
    left += [f"{len(floats) - _MOST_NAMED} smaller matrices"] * (len(floats) > _MOST_NAMED)
    left += [f"vectors such as norms and biases ({small / total:.1%})"] * bool(small)
    return f"Quantized {quantized / total:.1%} of {total:,} weights. Left in floats: {', '.join(left) or 'nothing'}."


def quantize_model(
    model: Model, plan: Plan, *, calibrate: Callable[[Model], object] | None = None, progress: bool | None = None
) -> Model:
    """Replace `model`'s linear layers and stacked experts in place, and return it.

    `plan` maps glob patterns on module names to None, an (activations, weights) pair or a `Scheme`; the first match
    wins. Every fault is reported before anything changes. `calibrate(model)` runs sample inputs: once for smoothing,
    and once for calibrated scales. By default the progress bar shows only on a terminal. A closing line on standard
    error says what was left in floats; `progress=False` silences both.
    """
    schemes = planned_schemes(model, plan, needs_values=True)
    if any(scheme.needs_calibration for scheme in schemes.values()) != (calibrate is not None):
        raise ValueError(
            f"calibrate and a plan entry with smoothing or input_scale={CALIBRATED!r} need each other; give both"
        )
    factors = {} if calibrate is None else smoothing_factors(model, schemes, calibrate)
    scales = {} if calibrate is None else static_scales(model, schemes, factors, calibrate)
    names_of: dict[int, list[str]] = {}
    for name in schemes:
        names_of.setdefault(id(model.get_submodule(name)), []).append(name)
    disable = None if progress is None else not progress
    for names in tqdm(names_of.values(), "Quantizing", unit="layer", disable=disable):
        old = model.get_submodule(names[0])  # one at a time, so that each float weight is freed as it goes
        scheme, factor = schemes[names[0]], factors.get(names[0])
        tensors: dict[str, Any] = {"input_scale": scales.get(names[0])}
        for attribute in weight_names(old):
            tensors[attribute] = quantize_weight(oriented(old, getattr(old, attribute)), scheme, factor)
            tensors[bias_name(attribute)] = getattr(old, bias_name(attribute), None)
        new = replacement(old, scheme, tensors)
        for name in reversed(names):
            install(model, name, new)
    integrations_in_use()
    if progress is not False:
        print(summary(model), file=sys.stderr)
    return model
