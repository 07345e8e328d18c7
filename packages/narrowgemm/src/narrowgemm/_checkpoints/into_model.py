"""Putting a checkpoint into its model. Everything is read and checked before the model changes."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch

from ..integrations._libraries import integration_of
from ..nn._model import Model
from ..nn._module import QuantizedModule
from ..nn._offload import is_offloaded
from ..nn._parameter import QuantizedWeight
from ..nn._plan import refuse
from ..nn._replace import check_model, install, weight_names
from ..nn._weight import decoded
from . import documents
from .checkpoint import Checkpoint, Form, naming, open_checkpoint
from .fitting import (
    State,
    drop_zero_biases,
    fill_ties,
    float_state,
    is_optional,
    is_spare,
    module_of,
    take_cache_scales,
    tensor_fault,
    tied_names,
)
from .layers import Modules, expand_routers, stored_layer, stored_layers
from .native import StrPath
from .shards import Shards
from .weights import value_of

_OF_ONE_EXPERT = re.compile(r"(.+)\.\d+\.\w+\.weight")


def _expand_mixed_experts(checkpoint: Checkpoint, modules: Modules) -> None:
    """Our version 1 files hold each expert's matrices apart, each with its own scheme or none. A stack has one."""
    groups = defaultdict(list)
    for name in (*checkpoint.weights, *checkpoint.tensors):
        found = _OF_ONE_EXPERT.fullmatch(name)
        if found and found[1] in modules and len(weight_names(modules[found[1]])) > 1:
            groups[found[1]].append(name)
    for stack, names in groups.items():
        weights = {name: checkpoint.weights[name].read() for name in names if name in checkpoint.weights}
        if weights and (len(weights) < len(names) or len({weight.scheme for weight in weights.values()}) > 1):
            warnings.warn(f"the experts {stack!r} have several schemes, so they are loaded as floats", stacklevel=3)
            for name in names:
                checkpoint.weights.pop(name, None)
                values = decoded(weights[name].values, torch.float32) if name in weights else checkpoint.tensors[name]
                checkpoint.tensors[name] = value_of(values).float()


def _new_layers(checkpoint: Checkpoint, modules: Modules, faults: list[str]) -> dict[str, QuantizedModule]:
    """Under every name that the model has for them."""
    made = {}
    for name in stored_layers(checkpoint, modules):
        held = next(modules[name].parameters(), None)
        device = "cpu" if held is None or held.is_meta else held.device
        try:
            made[modules[name]] = stored_layer(name, modules, checkpoint, device)
        except (TypeError, ValueError) as error:
            faults.append(f"layer {name!r}: {error}")
    return {name: made[module] for name, module in modules.items() if module in made}


def _mismatches(model: torch.nn.Module, tensors: Mapping[str, torch.Tensor], state: State) -> list[str]:
    faults = [
        f"{name!r} is in the model but not in the checkpoint"
        for name, held in state.items()
        if name not in tensors and (held.is_meta or not is_optional(model, name))
    ]
    for name, value in tensors.items():
        if name not in state:
            faults.append(f"{name!r} is in the checkpoint but not in the model")
        elif isinstance(state[name], QuantizedWeight):
            faults.append(f"{name!r} is quantized in the model but not in the checkpoint")
        elif fault := tensor_fault(name, value, state[name]):
            faults.append(fault)
    return faults


def _fill(model: torch.nn.Module, tensors: Mapping[str, torch.Tensor], state: State) -> list[str]:
    """Ties hold, unless the checkpoint gives their names different values. Returns the names that were untied."""
    filled: dict[int, str] = {}
    assigned, untied = dict[str, torch.Tensor](), []
    for name in (name for name in state if name in tensors):
        held, value = state[name], tensors[name]
        first = filled.setdefault(id(held), name)
        if first != name and (value is tensors[first] or torch.equal(value, tensors[first])):
            assigned |= {name: assigned[first]} if first in assigned else {}
        elif first != name or held.is_meta:
            value = value.to("cpu" if held.is_meta else held.device, held.dtype, copy=True)
            assigned[name] = (
                torch.nn.Parameter(value, held.requires_grad) if isinstance(held, torch.nn.Parameter) else value
            )
            untied += [name] * (first != name)
    model.load_state_dict(assigned, strict=False, assign=True)
    model.load_state_dict({name: value for name, value in tensors.items() if name not in assigned}, strict=False)
    return untied


def load_model(model: Model, path: StrPath) -> Model:
    """Load a checkpoint into `model`, and return it. Quantized layers replace their float ones.

    They quantize their activations as the checkpoint declares. The model keeps its devices and float types;
    parameters on the meta device come to the CPU. A transformers model also takes the folder's generation config.
    """
    check_model(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    if offloaded := next((name or "the model" for name in modules if is_offloaded(name, modules)), None):
        raise ValueError(f"{offloaded} is offloaded, and would get its old values back; load first, and offload then")
    shards, integration = Shards.at(Path(path)), integration_of(model)
    empty = all(parameter.is_meta for parameter in model.parameters())
    if empty and hasattr(model, "tie_weights"):
        model.tie_weights()  # type: ignore[operator]  # init_empty_weights undoes a transformers model's ties
    if empty and integration:
        integration.keep_in_float32(model)
    state, faults = float_state(model), list[str]()
    with naming(path):
        checkpoint = open_checkpoint(shards)
        if not shards.document() and not checkpoint.by_name:  # a file without a config
            checkpoint.form = Form.STATE_DICT
        if not checkpoint.from_peer:
            _expand_mixed_experts(checkpoint, modules)
        if integration:
            checkpoint = integration.in_model_names(model, checkpoint)
        settings = integration and integration.read_settings(model, shards)
        for name in documents.names(documents.field(shards.document(), "quantization_config", dict, {}), "unused"):
            if name not in state:
                checkpoint.tensors.pop(name, None)
        drop_zero_biases(checkpoint, state)
        expand_routers(checkpoint, modules)
        fill_ties(checkpoint, tied_names(model, state))
        quantized, unused_scales = set(stored_layers(checkpoint, modules)), take_cache_scales(checkpoint, state)
        layers = _new_layers(checkpoint, modules, faults)
        rest = {
            name: value_of(x) for name, x in checkpoint.tensors.items() if name in state or not is_spare(model, name)
        }
    faults += [
        f"{name!r} is quantized in the checkpoint, but is no layer's weight in the model"
        for name in checkpoint.weights
        if module_of(name) not in quantized - layers.keys() and (name in state or not is_spare(model, name))
    ]
    kept = {
        name: held for name, held in state.items() if module_of(name) not in quantized and module_of(name) not in layers
    }
    faults += _mismatches(model, rest, kept)
    faults += [
        f"{name!r} is on the meta device and is never saved; build the model under accelerate's init_empty_weights"
        for name, buffer in model.named_buffers()
        if buffer.is_meta and name not in state and module_of(name) not in layers
    ]
    refuse(f"{str(path)!r} does not fit the model, which is unchanged", faults)
    if unused_scales:
        warnings.warn(unused_scales, stacklevel=2)
    untied = _fill(model, rest, kept)
    for name, layer in layers.items():
        install(model, name, layer)
    if integration:
        integration.finish_loading(model, settings, untied)
    return model
