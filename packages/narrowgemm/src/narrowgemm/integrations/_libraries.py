"""Finding the integration for a model, without importing a library that the program does not use."""

import sys
from importlib import import_module
from typing import Any

import torch

from ..nn._module import QuantizedModule

_BASES = {"transformers.modeling_utils": "PreTrainedModel", "diffusers.models.modeling_utils": "ModelMixin"}


def integration_of(model: torch.nn.Module) -> Any:
    """The module that knows this model's library, or None. transformers 4 has no conversion rules, and gets none."""
    for module, base in _BASES.items():
        library = module.partition(".")[0]
        if isinstance(model, getattr(sys.modules.get(module), base, ())):
            too_old = library == "transformers" and sys.modules[library].__version__.startswith("4.")
            return None if too_old else import_module(f"{__package__}.{library}")
    return None


def quantized_layers(model: torch.nn.Module) -> dict[str, QuantizedModule]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, QuantizedModule)}


def mark(model: torch.nn.Module) -> None:
    """Makes `save_pretrained` write a folder that opens again, for `model` or the library's models inside it."""
    integration = integration_of(model)
    if integration is None:
        for child in model.children():
            mark(child)
    elif layers := quantized_layers(model):
        integration.mark(model, layers)
