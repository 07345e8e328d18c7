"""Quantized models in transformers' `from_pretrained`, `pipeline` and `save_pretrained`. See docs/pretrained.md.

Importing this registers a quantizer. It also wraps three of transformers' functions, for which there are no hooks: the
one that picks a quantizer, so that ours can open other projects' checkpoints; the one that loads tensors, so that the
quantized layers are in place before a device map is applied; and `save_pretrained`, so that the config describes the
layers however they were quantized. Other models pass through all three unchanged.
"""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.hooks import RemovableHandle
from tqdm import tqdm
from transformers import modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import build_glob_alternation
from transformers.initialization import meta_device_safe_creation_ops
from transformers.integrations.accelerate import expand_device_map, offload_weight
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._checkpoints.checkpoint import METHOD, Checkpoint, is_ours, naming, open_checkpoint
from .._checkpoints.fitting import float_state, module_of
from .._checkpoints.peers import METHODS
from .._checkpoints.shards import Shards
from .._checkpoints.state_dicts import has_schemes
from .._checkpoints.weights import Derived
from ..nn._model import summary
from ..nn._replace import install
from ..nn._stored import SCHEME_KEY
from ._config import Config, describe_on_saving, description, groups_of
from ._conversions import in_model_names, keep_only_renamings, stored_names
from ._libraries import quantized_layers, require
from ._loading import Loading, list_names_only

__all__ = ["NarrowgemmConfig"]

require("transformers")

WEIGHTS_STEM = "model"


@register_quantization_config(METHOD)
class NarrowgemmConfig(Config, QuantizationConfigMixin):  # type: ignore[misc]
    """`NarrowgemmConfig(plan)` quantizes a float checkpoint as it loads. `NarrowgemmConfig()` opens a quantized one."""


def _describe(model: Any, save_original_format: bool = True, **_: Any) -> None:
    """Makes the model's config say which layers are quantized now."""
    layers, held = quantized_layers(model), getattr(model.config, "quantization_config", None)
    if not layers:
        if isinstance(held, NarrowgemmConfig) or (isinstance(held, dict) and is_ours(held)):
            del model.config.quantization_config
        return
    keep_only_renamings(model)
    keys = [f"{name}.{SCHEME_KEY}" for name in layers]
    stored = stored_names(model, keys) if save_original_format else {key: key for key in keys}
    for config in (model.config, getattr(model.config, "text_config", None) or model.config):
        for key in ("quantization_config", "compression_config"):
            vars(config).pop(key, None)
    descriptions = {module_of(stored[key]): description(layers[module_of(key)]) for key in stored}
    model.config.quantization_config = NarrowgemmConfig(groups=groups_of(descriptions))


def read_settings(model: Any, shards: Shards) -> Any:
    """The folder's generation config, if it has one that this model can use."""
    stored = shards.document("generation_config.json") if model.can_generate() else None
    return type(model.generation_config).from_dict(stored) if stored else None


def finish_loading(model: Any, generation_config: Any, untied: Sequence[str]) -> None:
    if generation_config is not None:
        model.generation_config = generation_config
    for name in untied:
        model.all_tied_weights_keys.pop(name, None)
        if model.get_submodule(module_of(name)) is model.get_output_embeddings():
            model.config.tie_word_embeddings = False  # or the next `tie_weights` would overwrite the head


def empty_model(shards: Shards, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """The model of a folder's config, on the meta device. `dtype` serves if the config names none."""
    config = transformers.AutoConfig.from_pretrained(str(shards.folder), trust_remote_code=trust_remote_code)
    name, options = (config.architectures or [""])[0], {"dtype": config.dtype or dtype}
    remote = [auto for auto, place in getattr(config, "auto_map", {}).items() if str(place).endswith(f".{name}")]
    with torch.device("meta"), meta_device_safe_creation_ops():
        if remote and trust_remote_code:
            return getattr(transformers, remote[0]).from_config(config, trust_remote_code=True, **options)
        if not hasattr(transformers, name):
            raise ValueError(f"transformers {transformers.__version__} has no class {name!r}")
        return getattr(transformers, name)._from_config(config, **options)


def prepare_to_save(model: Any, checkpoint: Checkpoint) -> Checkpoint:
    """`in_model_names`, after which `stored_names` restores this checkpoint's names."""
    rules = get_model_conversion_mapping(model)
    renamed = in_model_names(model, checkpoint, rules)
    model._weight_conversions = [rule for rule in rules if rule.was_used()]
    keep_only_renamings(model)
    keep_in_float32(model)
    return renamed


def keep_in_float32(model: Any, dtype_plan: Mapping[str, torch.dtype] | None = None) -> None:
    """Gives an empty model the types that transformers would load it in, such as float32 for T5's `wo` in float16."""
    plan = model._get_dtype_plan(model.dtype) if dtype_plan is None else dtype_plan
    for pattern, dtype in plan.items():
        matches = build_glob_alternation([pattern])[0].search
        for name, held in float_state(model).items():
            if held.is_floating_point() and matches(name):
                held.data = held.data.to(dtype)


class _Slice:
    """transformers reads a stored tensor by indexing it."""

    def __init__(self, derived: Derived) -> None:
        self.derived = derived

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.derived.read()[index]

    def is_floating_point(self) -> bool:
        """transformers 5.17 asks, and then gives it the type that the model has for it."""
        return True


@register_quantizer(METHOD)
class NarrowgemmQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True  # with adapters
    is_compileable = True

    def __init__(self, quantization_config: NarrowgemmConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.plan = quantization_config.plan
        self.pre_quantized = quantization_config.plan is None
        self.stored_config: Mapping[str, Any] | None = None  # the checkpoint's own, which may be another project's
        self.shards: Shards | None = None
        self.sizes: dict[str, int] = {}
        self.loaded = False
        self.hooks: list[RemovableHandle] = []

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, device_map: Any = None, **kwargs: Any) -> None:
        files = [Path(file) for file in kwargs.get("checkpoint_files") or () if str(file).endswith(".safetensors")]
        with torch.device("cpu"), naming(model.name_or_path):
            self.shards = Shards.of(files, files[0].parent) if files else None
            if device_map is not None and (self.shards or not self.pre_quantized):
                self.sizes = self._loading(model, self.shards or Shards(), None).sizes()

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """So that a device map plans with the quantized sizes."""
        if param_name in self.sizes and param.numel():
            return self.sizes[param_name] / param.numel()
        return param.element_size()

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        return dtype

    def _loading(self, model: Any, shards: Shards, rules: Sequence[Any] | None) -> Loading:
        checkpoint = open_checkpoint(shards, self.stored_config)
        if self.pre_quantized and not checkpoint.weights:
            raise ValueError("the checkpoint is not quantized; give NarrowgemmConfig a plan")
        return Loading(model, in_model_names(model, checkpoint, rules), self.plan)

    def load(self, model: Any, state_dict: Mapping[str, Any], load_config: Any, **kwargs: Any) -> Any:
        """transformers loads the float tensors, already converted, and then the quantized layers go in."""
        if load_config.device_mesh is not None:
            raise ValueError("narrowgemm's layers cannot be loaded with a distributed_config; use a device_map")
        shards, self.shards, self.loaded = self.shards, None, True
        rules, index = load_config.weight_mapping or [], kwargs.get("disk_offload_index") or {}
        keep_in_float32(model, load_config.dtype_plan or {})
        loading = self._loading(model, shards or Shards({name: x[...] for name, x in state_dict.items()}), rules)
        rest = {name: _Slice(x) if isinstance(x, Derived) else x for name, x in loading.rest.items()}
        for name in rest.keys() & index.keys():
            if isinstance(rest[name], _Slice):  # the stored tensor of this name is not what the model holds
                del index[name]
        plain = replace(load_config, weight_mapping=[], hf_quantizer=self)
        info, index = _load_tensors(model=model, state_dict=rest, load_config=plain, **kwargs)
        model._weight_conversions = [rule for rule in rules if rule.was_used()]
        _install_layers(model, loading, load_config, index)
        self.hooks = list_names_only(model) if load_config.hf_quantizer is self else []
        info.missing_keys -= {name for name in info.missing_keys if module_of(name) in loading.layers}
        info.unexpected_keys |= set(loading.unplaced())
        for target, source in list(model.all_tied_weights_keys.items()):
            if module_of(target) in loading.layers or module_of(source) in loading.layers:
                del model.all_tied_weights_keys[target]
        return info, index

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        while self.hooks:
            self.hooks.pop().remove()
        _describe(model)
        if not self.pre_quantized and transformers.utils.logging.is_progress_bar_enabled():
            print(summary(model), file=sys.stderr)
        return model


def _install_layers(model: Any, loading: Loading, load_config: Any, disk_index: dict[str, Any]) -> None:
    keys = {name: f"{name}.{next(loading.modules[name].named_parameters())[0]}" for name in loading.layers}
    places = expand_device_map(load_config.device_map, list(keys.values()))
    devices = {name: "cpu" if places[key] == "disk" else places[key] for name, key in keys.items()}
    hidden = not transformers.utils.logging.is_progress_bar_enabled()
    for name, layer in tqdm(loading.new_layers(devices), "Loading quantized layers", len(keys), disable=hidden):
        if places[keys[name]] == "disk":
            from accelerate.utils import set_module_tensor_to_device

            for key, tensor in layer.state_dict(prefix=f"{name}.").items():
                offload_weight(tensor.contiguous(), key, load_config.disk_offload_folder, disk_index)
            for key, _ in list(layer.named_parameters()):
                set_module_tensor_to_device(layer, key, "meta")
                getattr(layer, key)._is_hf_initialized = True
        install(model, name, layer)


_pick_quantizer = modeling_utils.get_hf_quantizer
_load_tensors = modeling_utils.convert_and_load_state_dict_in_model


@wraps(_pick_quantizer)
def _pick_ours_or_theirs(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Another project's checkpoint is ours to open if the caller says so, or if transformers could not open it.

    transformers skips a method that it does not know, and needs the other project's package for most that it does.
    """
    own = getattr(config, "quantization_config", None)
    stored = own or getattr(config.get_text_config(decoder=True), "quantization_config", None)
    stored = stored.to_dict() if isinstance(stored, QuantizationConfigMixin) else stored
    if isinstance(quantization_config, dict) and is_ours(quantization_config):
        quantization_config = NarrowgemmConfig(**quantization_config)
    if quantization_config is None and stored and stored.get("quant_method") in METHODS:
        if stored["quant_method"] in AUTO_QUANTIZER_MAPPING:
            with suppress(ImportError):
                return _pick_quantizer(config, None, *args, **kwargs)
        quantization_config = NarrowgemmConfig()
    if stored and isinstance(quantization_config, NarrowgemmConfig):  # transformers would prefer the stored one
        config.quantization_config, quantization_config = quantization_config.to_dict(), None
    quantizer, *others = _pick_quantizer(config, quantization_config, *args, **kwargs)
    if isinstance(quantizer, NarrowgemmQuantizer):
        quantizer.stored_config = stored
    return quantizer, *others


@wraps(_load_tensors)
def _load_ours_or_theirs(model: Any, state_dict: Mapping[str, Any], load_config: Any, **kwargs: Any) -> Any:
    """Our tensors are also recognized in a folder whose config does not announce them, such as one of version 1."""
    quantizer, announced = load_config.hf_quantizer, load_config.hf_quantizer is not None
    if not announced and has_schemes(state_dict):
        quantizer = NarrowgemmQuantizer(NarrowgemmConfig())
        if hasattr(model.config, "quantization_config"):  # the caller's `quantization_config=None` erased ours
            quantizer.stored_config = NarrowgemmConfig().to_dict()
    if not isinstance(quantizer, NarrowgemmQuantizer) or quantizer.loaded:  # an adapter comes this way too
        return _load_tensors(model=model, state_dict=state_dict, load_config=load_config, **kwargs)
    with naming(model.name_or_path):
        result = quantizer.load(model, state_dict, load_config, **kwargs)
    if not announced:
        _describe(model)
    return result


modeling_utils.get_hf_quantizer = _pick_ours_or_theirs
modeling_utils.convert_and_load_state_dict_in_model = _load_ours_or_theirs
describe_on_saving(modeling_utils.PreTrainedModel, _describe)
