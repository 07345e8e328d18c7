"""Which modules can be quantized, and putting a quantized layer in the place of one."""

from collections.abc import Mapping
from typing import Any

import torch

from narrowgemm_formats import Format

from .._tensor.qtensor import QTensor
from ._experts import Experts
from ._linear import Linear, layer_options
from ._module import QuantizedModule
from ._offload import is_offloaded
from ._scheme import Scheme
from ._stacked import gate_of, is_stacked, is_transposed

# Known by name, since narrowgemm does not import transformers. Each computes a Linear's product in its own `forward`.
_CONV1D = "transformers.pytorch_utils.Conv1D.forward"
_FALCON = "transformers.models.falcon.modeling_falcon.FalconLinear.forward"


def _forward_name(module: torch.nn.Module) -> str:
    forward = type(module).forward
    return f"{forward.__module__}.{forward.__qualname__}"


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; use a torch.nn.Module")
    if weight_names(model):
        raise TypeError(
            f"model is one {type(model).__name__}, which cannot be replaced in place; wrap it in torch.nn.Sequential"
        )


def weight_names(module: torch.nn.Module) -> tuple[str, ...]:
    """The parameters that quantizing it would quantize; empty if it is no layer."""
    if isinstance(module, QuantizedModule):
        return module.weight_names
    if isinstance(module, torch.nn.Linear) or _forward_name(module) == _CONV1D:
        return ("weight",)
    if is_stacked(module):
        return tuple(name for name in ("gate_up_proj", "up_proj", "down_proj") if name in module._parameters)
    return ()


def oriented(module: torch.nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """One of `module`'s float weights as `[..., N, K]`."""
    transposed = is_transposed(module) if is_stacked(module) else _forward_name(module) == _CONV1D
    return weight.mT if transposed else weight


def bias_name(weight_name: str) -> str:
    return "bias" if weight_name == "weight" else f"{weight_name}_bias"


def adapters(modules: Mapping[str, torch.nn.Module]) -> set[str]:
    """The modules that peft trains."""
    roots = [
        f"{name}.{part}".lstrip(".")
        for name, module in modules.items()
        for part in getattr(type(module), "adapter_layer_names", ())
    ]
    return {name for root in roots if root in modules for name, _ in modules[root].named_modules(prefix=root)}


def replacement_fault(name: str, modules: Mapping[str, torch.nn.Module]) -> str | None:
    """Why putting a quantized layer in this one's place would change more than the product, if so."""
    layer = modules[name]
    if isinstance(modules[name.rpartition(".")[0]], torch.nn.MultiheadAttention):
        return "MultiheadAttention reads its weight without calling it"
    if is_offloaded(name, modules):
        return "it is offloaded; quantize the model first, or as it loads, and offload it then"
    hook = getattr(layer, "_hf_hook", None)
    known = type(layer).forward is torch.nn.Linear.forward or type(layer) is Linear or is_stacked(layer)
    replaced = "forward" in vars(layer) and (hook is None or getattr(layer._old_forward, "__self__", None) is not layer)
    if replaced or not (known or _forward_name(layer) in (_CONV1D, _FALCON)):
        return f"this {type(layer).__name__} has a forward of its own, which would be lost"
    if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks:
        return "it has hooks, which would be lost"
    if is_stacked(layer) and not isinstance(layer, Experts):
        try:
            gate_of(layer)
        except ValueError as error:
            return str(error)
    return None


def experts_fault(scheme: Scheme) -> str | None:
    """Why stacked experts cannot follow `scheme`, if so."""
    if scheme.smoothing is not None:
        return "experts take no smoothing; give them an entry of their own"
    format = None if scheme.activations is None else Format.of(scheme.activations)
    if format is not None and scheme.activation_rounding not in (None, format.scale_rule(None)):
        return f"experts take only the default activation_rounding, {format.scale_rule(None)!r}"
    if format is not None and format.block[0] != 1 and scheme.input_scale is None:
        return f"a dynamic {format} scale would mix the tokens of experts; use a scale per row, or an input_scale"
    return None


def replacement(old: torch.nn.Module, scheme: Scheme, tensors: Mapping[str, Any]) -> QuantizedModule:
    """The layer that stands for `old`, on the device of the QTensors.

    `tensors` has a QTensor for each of `weight_names(old)`, the biases, and the static scales if `scheme` has any.
    """
    names = weight_names(old)
    first = getattr(old, names[0])
    device, biases = tensors[names[0]].device, {}
    for name in names:
        shape, bias = oriented(old, getattr(old, name)).shape, bias_name(name)
        if not isinstance(tensors[name], QTensor) or tensors[name].shape != shape:
            raise ValueError(f"its {name} is {list(tensors[name].shape)} in the checkpoint, {list(shape)} in the model")
        given, held = tensors.get(bias), getattr(old, bias, None)
        if (given is None) != (held is None):
            raise ValueError(f"only the {'model' if given is None else 'checkpoint'} gives it a {bias}")
        if given is not None and held is not None:
            biases[bias] = given.detach().to(device, held.dtype).requires_grad_(held.requires_grad)
    scale = tensors.get("input_scales", tensors.get("input_scale"))
    if scale is None and isinstance(scheme.input_scale, int | float):
        scale = [scheme.input_scale] * len(names)
    if scale is None and scheme.input_scale is not None:
        raise ValueError("its input_scale is missing")
    if scale is not None and scheme.input_scale is None:
        raise ValueError("it has an input_scale, but the checkpoint declares no static format for its activations")
    if names == ("weight",):
        new: QuantizedModule = Linear(
            tensors["weight"], biases.get("bias"), dtype=first.dtype, **layer_options(scheme, scale)
        )
    elif fault := experts_fault(scheme):
        raise ValueError(fault)
    else:
        shared = ("activations", "weight_rounding", "fast_accum", "batch_invariant")
        new = Experts(
            *(tensors[name] for name in names),
            gate=old.gate if isinstance(old, Experts) else gate_of(old),
            gate_up_bias=biases.get("gate_up_proj_bias"),
            down_bias=biases.get("down_proj_bias"),
            input_scales=scale,
            dtype=first.dtype,
            transposed=is_transposed(old),
            **{option: getattr(scheme, option) for option in shared},
        )
        new.is_transposed = getattr(old, "is_transposed", False)  # as peft would have found it, for an adapter's shape
    for holder in (new, *new.parameters()):
        holder._is_hf_initialized = True  # type: ignore[attr-defined]  # or transformers' init_weights draws new values
    return new.train(old.training)


def install(model: torch.nn.Module, name: str, new: QuantizedModule) -> None:
    old, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    new.name_as(name)
    if hasattr(old, "_hf_hook") and not hasattr(new, "_hf_hook"):  # a device map's, which moves the layer's input
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)
    if _forward_name(old) == _CONV1D and getattr(parent, "fan_in_fan_out", False):
        parent.fan_in_fan_out = False  # type: ignore[assignment]  # peft's adapter would merge into [K, N]
    model.set_submodule(name, new)
