"""Finding the integration for a model, without importing a library that the program does not use.

Beside its public config, each integration has the same functions for `load_model` and `convert`: `in_model_names`,
`keep_in_float32`, `read_settings` and `finish_loading`; `empty_model`, `prepare_to_save` and `stored_names`.
"""

import re
import sys
from importlib import import_module
from typing import Any, NamedTuple

import torch

from ..nn._module import QuantizedModule


class _Library(NamedTuple):
    """Its models derive from the class `base` of `module`."""

    module: str
    base: str
    oldest: tuple[int, int]


_LIBRARIES = {
    "transformers": _Library("transformers.modeling_utils", "PreTrainedModel", (5, 17)),
    "diffusers": _Library("diffusers.models.modeling_utils", "ModelMixin", (0, 43)),
}


def _is_supported(name: str) -> bool:
    return tuple(map(int, re.findall(r"\d+", import_module(name).__version__)[:2])) >= _LIBRARIES[name].oldest


def require(name: str) -> None:
    if not _is_supported(name):
        major, minor = _LIBRARIES[name].oldest
        raise ImportError(f"{name} is {sys.modules[name].__version__}; its integration needs {major}.{minor} or later")


def integrations_in_use() -> dict[type, Any]:
    """Imports the integration of each library whose models the program uses, and gives it under their base class.

    Whatever makes quantized layers calls this, so that `save_pretrained` is right even if the user imported none.
    """
    return {
        getattr(sys.modules[library.module], library.base): import_module(f"{__package__}.{name}")
        for name, library in _LIBRARIES.items()
        if library.module in sys.modules and _is_supported(name)
    }


def integration_of(model: torch.nn.Module) -> Any:
    """None for a model of neither library."""
    return next((found for base, found in integrations_in_use().items() if isinstance(model, base)), None)


def quantized_layers(model: torch.nn.Module) -> dict[str, QuantizedModule]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, QuantizedModule)}
