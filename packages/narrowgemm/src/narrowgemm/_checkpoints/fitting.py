"""Comparing a checkpoint with its model, once both use the same names."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

import torch

from ..nn._module import QuantizedModule
from .checkpoint import Checkpoint
from .peers import CACHE_SCALES
from .weights import Derived, Source, value_of

State = Mapping[str, torch.Tensor]

_OLD_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")  # stored by earlier releases of transformers


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def float_state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The state dict that `model` would have if none of its layers were quantized."""
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, QuantizedModule)}
    state = {name: value for name, value in model.state_dict(keep_vars=True).items() if module_of(name) not in layers}
    for name, layer in layers.items():
        state |= dict(layer.named_parameters(name, recurse=False))
    return state


def tied_names(model: torch.nn.Module, state: State) -> list[list[str]]:
    """The groups of names that stand for one tensor, or will once transformers has tied them, with the source first."""
    declared: Mapping[str, str] = getattr(model, "all_tied_weights_keys", {})
    groups = defaultdict(list)
    for name in sorted(state, key=lambda name: name in declared):
        groups[id(state.get(declared.get(name, name), state[name]))].append(name)
    return [names for names in groups.values() if len(names) > 1]


def fill_ties(checkpoint: Checkpoint, ties: list[list[str]], layers: Collection[str] | None = None) -> None:
    """A checkpoint holds a tied tensor once. This gives it its other names: all, or those that `layers` untie."""
    for names in ties:
        stored = [name for name in names if name in checkpoint.tensors]
        for name in names if stored else ():
            untied = layers is None or module_of(name) in layers or module_of(names[0]) in layers
            if name not in checkpoint.weights and (
                untied or all(module_of(other) in (layers or ()) for other in stored)
            ):
                checkpoint.tensors.setdefault(name, checkpoint.tensors[stored[0]])


def is_spare(model: torch.nn.Module, name: str) -> bool:
    """Whether the model's class expects checkpoints to hold this without a place for it, as with a draft layer."""
    patterns = (*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()), *_OLD_BUFFERS)
    return any(re.search(pattern, name) for pattern in patterns)


def is_optional(model: torch.nn.Module, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in getattr(model, "_keys_to_ignore_on_load_missing", None) or ())


def take_cache_scales(checkpoint: Checkpoint, state: State) -> str | None:
    """Removes the KV cache's scales, and returns the warning that they deserve."""
    unused = [name for name in checkpoint.tensors if name not in state and name.rpartition(".")[2] in CACHE_SCALES]
    for name in unused:
        del checkpoint.tensors[name]
    return f"the KV cache stays unquantized, so scales such as {unused[0]!r} are unused" if unused else None


def drop_zero_biases(checkpoint: Checkpoint, state: State) -> None:
    """AutoGPTQ stores zeros for a layer that has no bias."""
    for name in [name for name in checkpoint.tensors if checkpoint.from_peer and name.endswith(".bias")]:
        if name not in state and not value_of(checkpoint.tensors[name]).any():
            del checkpoint.tensors[name]


def unscaled_fault(name: str, source: Source, held: torch.Tensor) -> str | None:
    """Codes must never be taken for values."""
    if source.dtype is None or source.dtype.itemsize > 1 or source.dtype == held.dtype:
        return None
    if held.is_floating_point() and (isinstance(source, Derived) or source.numel()):
        return f"{name!r} is {source.dtype} in the checkpoint, with nothing to say how it is scaled"
    return None


def tensor_fault(name: str, value: torch.Tensor, held: torch.Tensor) -> str | None:
    if value.shape != held.shape:
        return f"{name!r} is {list(value.shape)} in the checkpoint, {list(held.shape)} in the model"
    return unscaled_fault(name, value, held)
