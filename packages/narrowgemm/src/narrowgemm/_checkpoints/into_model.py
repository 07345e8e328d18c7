"""Putting a checkpoint into its model. Everything is read and checked before the model changes."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from .._ops.dequantize import dequantize
from .._tensor.dtypes import FLOATS
from .._tensor.qtensor import QTensor
from ..nn import Linear, Scheme
from ..nn._linear import layer_options
from ..nn._model import Model
from ..nn._plan import refuse
from ..nn._replace import check_model, replacement_fault
from ..nn._stored import SCHEME_KEY, read_scheme
from .checkpoint import Checkpoint, read_checkpoint
from .fused_experts import experts_apart
from .native import StrPath
from .peer_layer import CACHE_SCALES


def _device_for(held: torch.Tensor | QTensor) -> torch.device:
    return torch.device("cpu") if held.device.type == "meta" else held.device


def _stored_layer(name: str, checkpoint: Checkpoint) -> tuple[QTensor, Scheme | None, Any, Any]:
    """Takes a layer's weight, scheme, bias and static scale out of the checkpoint."""
    parts = ("weight", "weight_data", "weight_scale", SCHEME_KEY, "bias", "input_scale")
    taken: list[Any] = [checkpoint.tensors.pop(f"{name}.{part}", None) for part in parts]
    weight, data, scale, stored, bias, input_scale = taken
    scheme = checkpoint.schemes.get(name) if stored is None else read_scheme(stored)
    if not isinstance(weight, QTensor):
        if scheme is None or data is None or scale is None:
            raise ValueError("its weight_data or its weight_scale is missing")
        weight = QTensor.from_parts(data, scale, scheme.weights)
    return weight, scheme, bias, input_scale


def _new_layer(name: str, checkpoint: Checkpoint, modules: Mapping[str, torch.nn.Module]) -> Linear:
    weight, scheme, bias, input_scale = _stored_layer(name, checkpoint)
    old: Any = modules.get(name)
    if not isinstance(old, torch.nn.Linear) and type(old) is not Linear:
        found = "has no such module" if old is None else f"has a {type(old).__name__} there, not a Linear"
        raise ValueError(f"it is quantized in the checkpoint, but the model {found}")
    if fault := replacement_fault(name, modules):
        raise ValueError(fault)
    if weight.shape != old.weight.shape:
        raise ValueError(f"its weight is {list(weight.shape)} in the checkpoint, {list(old.weight.shape)} in the model")
    if (bias is None) != (old.bias is None):
        raise ValueError(f"only the {'model' if bias is None else 'checkpoint'} gives it a bias")
    scheme = scheme or (old.scheme if isinstance(old, Linear) else Scheme(None, weight.format))
    if input_scale is None and scheme.input_scale is not None:
        raise ValueError("its input_scale is missing")
    if input_scale is not None and scheme.input_scale is None:
        raise ValueError("it has an input_scale, but the checkpoint declares no static format for its activations")
    device, dtype = _device_for(old.weight), old.weight.dtype
    layer = Linear(weight.to(device), None if bias is None else bias.to(device), **layer_options(scheme, input_scale))
    return layer.to(dtype).train(old.training)


def _expand_experts(checkpoint: Checkpoint, state: Mapping[str, torch.Tensor]) -> list[str]:
    """A model holds experts as one float parameter, which takes their exact values if its type is wide enough."""
    faults = []
    for name in checkpoint.experts:
        stack = checkpoint.tensors.pop(f"{name}.weight")
        assert isinstance(stack, QTensor)
        dtype = state[name].dtype if name in state and state[name].dtype in FLOATS else torch.bfloat16
        if dtype == torch.float16:
            faults.append(f"{name!r}: float16 cannot hold every mxfp4 value; make the model bf16 or float32")
        checkpoint.tensors[name] = dequantize(stack, dtype).mT.contiguous()
    return faults


def _with_ties(tensors: dict[str, Any], state: Mapping[str, torch.Tensor], kept: list[str]) -> dict[str, Any]:
    """A checkpoint holds a tied weight once."""
    sources = {id(state[name]): name for name in tensors if name in state}
    return {name: tensors[sources[id(state[name])]] for name in kept if id(state[name]) in sources} | tensors


def _mismatches(tensors: Mapping[str, Any], state: Mapping[str, torch.Tensor], kept: list[str]) -> list[str]:
    faults = [f"{name!r} is in the model but not in the checkpoint" for name in kept if name not in tensors]
    for name, value in tensors.items():
        if name not in state:
            faults.append(f"{name!r} is in the checkpoint but not in the model")
        elif isinstance(value, QTensor):
            faults.append(f"{name!r} is quantized in the checkpoint, but is not a Linear's weight in the model")
        elif value.shape != state[name].shape:
            faults.append(f"{name!r} is {list(value.shape)} in the checkpoint, {list(state[name].shape)} in the model")
        elif value.element_size() == 1 and value.dtype != state[name].dtype and state[name].is_floating_point():
            faults.append(f"{name!r} is {value.dtype} in the checkpoint, with nothing to say how it is scaled")
    return faults


def _materialized(tensors: Mapping[str, torch.Tensor], state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """What replaces the model's meta tensors: one object for each of them, so that ties hold."""
    made: dict[int, torch.Tensor] = {}
    for name, value in tensors.items():
        held = state[name]
        if held.is_meta and id(held) not in made:
            value = value.to(held.dtype)
            is_parameter = isinstance(held, torch.nn.Parameter)
            made[id(held)] = torch.nn.Parameter(value, held.requires_grad) if is_parameter else value
    return {name: made[id(state[name])] for name in tensors if state[name].is_meta}


def _drop_spare_tensors(checkpoint: Checkpoint, model: torch.nn.Module) -> None:
    """A transformers or diffusers class lists those that it has no place for, such as DeepSeek's draft layer."""
    patterns, held = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or (), model.state_dict()
    for name in [name for name in checkpoint.tensors if any(re.search(pattern, name) for pattern in patterns)]:
        if name not in held and f"{name.rpartition('.')[0]}.weight" not in held:
            del checkpoint.tensors[name]


def _load_into(model: torch.nn.Module, checkpoint: Checkpoint, path: StrPath) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    state = model.state_dict(keep_vars=True)
    faults = _expand_experts(checkpoint, state)
    quantized = {
        name.rpartition(".")[0]: None
        for name, value in checkpoint.tensors.items()
        if name.endswith(f".{SCHEME_KEY}") or (name.endswith(".weight") and isinstance(value, QTensor))
    }
    layers = {}
    for name in quantized:
        try:
            layers[name] = _new_layer(name, checkpoint, modules)
        except (TypeError, ValueError) as error:
            faults.append(f"layer {name!r}: {error}")
    unused = [name for name in checkpoint.tensors if name not in state and name.rpartition(".")[2] in CACHE_SCALES]
    for name in unused:
        del checkpoint.tensors[name]
    kept = [name for name in state if name.rpartition(".")[0] not in quantized]
    tensors = _with_ties(checkpoint.tensors, state, kept)
    faults += _mismatches(tensors, state, kept)
    faults += [
        f"{name!r} is on the meta device and is never saved; build the model under accelerate's init_empty_weights"
        for name, buffer in model.named_buffers()
        if buffer.is_meta and name not in state
    ]
    refuse(f"{str(path)!r} does not fit the model, which is unchanged", faults)
    if unused:
        warnings.warn(f"the KV cache stays unquantized, so scales such as {unused[0]!r} are unused", stacklevel=3)
    if checkpoint.experts:
        warnings.warn("the experts are loaded as floats, exactly, since there is no grouped GEMM", stacklevel=3)
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    model.load_state_dict(_materialized(tensors, state), strict=False, assign=True)
    model.load_state_dict({name: value for name, value in tensors.items() if not state[name].is_meta}, strict=False)


def load_model(model: Model, path: StrPath) -> Model:
    """Load a checkpoint into `model`, and return it. Quantized layers replace their `torch.nn.Linear`s.

    They quantize their activations as the checkpoint declares. The model keeps its devices and float types;
    parameters on the meta device come to the CPU.
    """
    check_model(model)
    checkpoint = read_checkpoint(path)
    if hasattr(model, "tie_weights") and all(parameter.is_meta for parameter in model.parameters()):
        model.tie_weights()  # type: ignore[operator]  # init_empty_weights undoes a transformers model's ties
    _drop_spare_tensors(checkpoint, model)
    with experts_apart(model, checkpoint.tensors):
        _load_into(model, checkpoint, path)
    return model
