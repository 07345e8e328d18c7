"""Quantized models in diffusers' `from_pretrained` and `save_pretrained`. See docs/pretrained.md.

Importing this registers a quantizer. It also wraps `save_pretrained`, so that the config describes the quantized
layers, and group offloading to the disk.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.models.model_loading_utils import _determine_param_device, load_state_dict
from diffusers.quantizers import DiffusersQuantizer, auto
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch.utils.hooks import RemovableHandle

from .._checkpoints.checkpoint import METHOD, Checkpoint, is_ours, naming, open_checkpoint
from .._checkpoints.fitting import module_of
from .._checkpoints.peers import METHODS
from .._checkpoints.shards import Shards
from .._checkpoints.weights import value_of
from ..nn._model import summary
from ..nn._replace import install
from ._config import Config, describe_on_saving, description, groups_of
from ._group_offloading import offload_quantized_weights_too
from ._libraries import quantized_layers, require
from ._loading import Loading, list_names_only

__all__ = ["NarrowgemmConfig"]

require("diffusers")

WEIGHTS_STEM = "diffusion_pytorch_model"


class NarrowgemmConfig(Config, QuantizationConfigMixin):  # type: ignore[misc]
    """`NarrowgemmConfig(plan)` quantizes a float checkpoint as it loads. A quantized one needs no config."""

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Another project's config is read from the folder, with its tensors."""
        return super().from_dict(config_dict if is_ours(config_dict) else {}, *args, **kwargs)


def _describe(model: Any, **_: Any) -> None:
    """Makes the model's config say which layers are quantized now."""
    if layers := quantized_layers(model):
        groups = groups_of({name: description(layer) for name, layer in layers.items()})
        model.register_to_config(quantization_config=NarrowgemmConfig(groups=groups))


def in_model_names(model: Any, checkpoint: Checkpoint) -> Checkpoint:
    """diffusers renames only the attention layers of its oldest checkpoints."""
    tensors, weights = dict(checkpoint.tensors), dict(checkpoint.weights)
    for entries in (tensors, weights):
        model._fix_state_dict_keys_on_load(entries)
    return replace(checkpoint, tensors=tensors, weights=weights)


prepare_to_save = in_model_names


def keep_in_float32(model: Any) -> None:
    """Gives an empty model the types that diffusers would load it in."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and any(kept in name.split(".") for kept in model._keep_in_fp32_modules or ()):
            parameter.data = parameter.data.float()


def stored_names(model: Any, names: Sequence[str]) -> dict[str, str]:
    return {name: name for name in names}


def read_settings(model: Any, shards: Shards) -> None:
    """A diffusers model has none beside its config."""


def finish_loading(model: Any, settings: None, untied: Sequence[str]) -> None:
    """diffusers keeps no record of ties."""


def empty_model(shards: Shards, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """The model of a folder's config, on the meta device, in float32 as `from_pretrained` would make it."""
    from accelerate import init_empty_weights

    config = shards.document()
    if not hasattr(diffusers, name := str(config["_class_name"])):
        raise ValueError(f"diffusers {diffusers.__version__} has no class {name!r}")
    with init_empty_weights():
        return getattr(diffusers, name).from_config(config)


class NarrowgemmQuantizer(DiffusersQuantizer):  # type: ignore[misc]
    is_serializable = True
    is_trainable = True  # with adapters
    is_compileable = True
    supports_parallel_loading = False
    use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: NarrowgemmConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.plan = quantization_config.plan
        self.files: list[Path] = []
        self.device_map: Any = None
        self.pending: tuple[Any, Loading] | None = None
        self.loaded_keys: list[str] = []
        self.hooks: list[RemovableHandle] = []

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """It is called last with the device map that will be used."""
        self.device_map = device_map

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        """diffusers reports missing and unused tensors by this list, which is corrected once the model is known."""
        self.files = [Path(file) for file in checkpoint_files]
        return self.loaded_keys

    def _shards(self) -> Shards:
        if all(file.suffix == ".safetensors" for file in self.files):
            return Shards.of(self.files, self.files[0].parent)
        tensors = {name: x for file in self.files for name, x in load_state_dict(str(file)).items()}
        return Shards(tensors, folder=self.files[0].parent)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        keep_in_float32(model)
        with naming(self.files[0].parent):
            checkpoint = in_model_names(model, open_checkpoint(self._shards()))
            if self.plan is None and not checkpoint.weights:
                raise ValueError("the checkpoint is not quantized; give NarrowgemmConfig a plan")
            loading = Loading(model, checkpoint, self.plan)
        self.pending = (model, loading)
        self.loaded_keys += [*loading.rest, *(name for name in model.state_dict() if module_of(name) in loading.layers)]
        self.loaded_keys += [name for name in checkpoint.weights if module_of(name) not in loading.layers]

    def get_special_dtypes_update(self, model: Any, torch_dtype: Any) -> dict[str, torch.dtype]:
        """So that a device map plans with the quantized sizes, which it can only take in whole bytes."""
        return dict.fromkeys(self.pending[1].sizes() if self.pending else (), torch.uint8)

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """The first shard stands for them all: the layers go in, and diffusers gets every other tensor."""
        if self.pending is None:
            return {}
        (model, loading), self.pending = self.pending, None
        devices = {name: _determine_param_device(f"{name}.weight", self.device_map) for name in loading.layers}
        if on_disk := next((name for name, device in devices.items() if device == "disk"), None):
            raise ValueError(
                f"the device map puts the quantized layer {on_disk!r} on the disk, which diffusers cannot do while "
                "loading; load the model to the CPU, and offload it then"
            )
        with naming(self.files[0].parent):
            for name, layer in loading.new_layers(devices):
                install(model, name, layer)
        self.hooks = list_names_only(model)
        return {name: value_of(source) for name, source in loading.rest.items()}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        while self.hooks:
            self.hooks.pop().remove()
        if quantized_layers(model):
            _describe(model)
            if self.plan and diffusers.utils.logging.is_progress_bar_enabled():
                print(summary(model), file=sys.stderr)
        return model


for _method in (METHOD, *METHODS):  # diffusers has no call for this. It keeps the methods that it knows itself.
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING.setdefault(_method, NarrowgemmConfig)
auto.AUTO_QUANTIZER_MAPPING[METHOD] = NarrowgemmQuantizer
describe_on_saving(diffusers.ModelMixin, _describe)
offload_quantized_weights_too()
