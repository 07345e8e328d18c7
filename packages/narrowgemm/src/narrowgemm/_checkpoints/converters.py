"""The two ways in which `convert` finds a checkpoint's layers: in its model, or else by its tensors' names."""

import json
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from .._tensor.dtypes import FLOATS
from .._tensor.qtensor import QTensor, unwrapped
from ..integrations._config import Config, description, groups_of
from ..integrations._loading import Loading
from ..nn import Scheme
from ..nn._plan import Plan, match_plan, read_plan, refuse, shape_fault
from ..nn._replace import weight_names
from ..nn._stored import SCHEME_KEY, stored_scheme, stored_weight
from ..nn._weight import quantize_weight
from .checkpoint import BY_NAME_STEM, Checkpoint, open_checkpoint
from .fitting import float_state, is_optional, is_spare, module_of, tensor_fault, tied_names
from .layers import calibration_faults, finite_weight
from .native import Value, save, stored_names, write_tensors
from .peers import named_like_embedding
from .shards import Shards
from .weights import value_of

Entries = dict[str, Value]

_NOTHING_CONVERTED = "nothing was converted (a plan entry of null leaves a layer alone)"


class Converter(ABC):
    """`entries` yields `count` times, each time a layer or another tensor. The files' names start with `stem`."""

    stem: str
    count: int
    quantized: list[str]
    left_alone: list[str]

    @abstractmethod
    def entries(self, device: str) -> Iterator[Entries]: ...

    @abstractmethod
    def write(self, entries: Entries, file: Path) -> list[str]:
        """One shard of a folder. Returns the names in it."""

    @abstractmethod
    def finish(self, folder: Path) -> None: ...


def _schemes(plan: Plan, layers: list[str], others: Mapping[str, str]) -> tuple[dict[str, Scheme], list[str]]:
    """And the plan's faults. An overruled pattern is one, since a tool that sorts a JSON file's keys puts "*" first."""
    matched, unmatched, overruled = match_plan(read_plan(plan), layers, others)
    schemes = {name: scheme for name, scheme in matched.items() if scheme is not None}
    faults = unmatched + overruled + calibration_faults(schemes)
    return schemes, faults or ["the plan quantizes no layer"] * (not schemes)


class ByName(Converter):
    """Every matrix called `<layer>.weight` is a linear layer, unless it has an embedding's name.

    Only `load_model` opens the result, so its files have a name that `from_pretrained` does not look for.
    """

    stem = BY_NAME_STEM

    def __init__(self, shards: Shards, plan: Plan) -> None:
        self.tensors, self.weights, others = shards.tensors, dict[str, str](), {}
        for name, tensor in shards.tensors.items():
            layer, _, part = name.rpartition(".")
            others[name] = "a tensor; patterns match layers' names, without the last part"
            if layer and part == "weight" and tensor.ndim == 2 and not named_like_embedding(layer):
                self.weights[layer] = name
            elif part == "weight":
                others[layer] = "an embedding" if tensor.ndim == 2 else "not a matrix"
        config, tables = shards.document(), [name for name in shards.tensors if name.endswith("embed_tokens.weight")]
        has_head = "ForCausalLM" in str(config.get("architectures")) and config.get("tie_word_embeddings", True)
        if has_head and len(tables) == 1 and not any(name.endswith("lm_head") for name in self.weights):
            self.weights["lm_head"] = tables[0]
        self.schemes, faults = _schemes(plan, list(self.weights), others)
        for name, scheme in self.schemes.items():
            weight = self.tensors[self.weights[name]]
            if fault := shape_fault(scheme, weight.shape, weight.dtype):
                faults.append(f"layer {name!r}: {fault}")
        refuse(_NOTHING_CONVERTED, faults)
        self.rest = [name for name in self.tensors if name.removesuffix(".weight") not in self.schemes]
        self.quantized = list(self.schemes)
        self.left_alone = [name for name in self.weights if name not in self.schemes]
        self.count = len(self.rest) + len(self.schemes)

    def entries(self, device: str) -> Iterator[Entries]:
        for name in self.rest:
            yield {name: self.tensors[name]}
        for name, scheme in self.schemes.items():
            try:
                q = quantize_weight(finite_weight(self.tensors[self.weights[name]].to(device)), scheme)
            except ValueError as error:
                raise ValueError(f"layer {name!r}: {error}") from None
            parts: Entries = {"weight": q.to("cpu"), SCHEME_KEY: stored_scheme(scheme)}
            if scheme.input_scale is not None:
                parts["input_scale"] = torch.tensor([scheme.input_scale], dtype=torch.float32)
            yield {f"{name}.{part}": value for part, value in parts.items()}

    def write(self, entries: Entries, file: Path) -> list[str]:
        save(entries, file)
        return stored_names(entries)

    def finish(self, folder: Path) -> None:
        """The config stays as it is."""


class ByModel(Converter):
    """Writes what `from_pretrained` with this plan and then `save_pretrained` would."""

    def __init__(self, integration: Any, model: Any, shards: Shards, checkpoint: Checkpoint, plan: Plan) -> None:
        self.integration, self.model, self.config = integration, model, shards.document()
        self.stem, self.state, self.descriptions = integration.WEIGHTS_STEM, float_state(model), dict[str, str]()
        modules = dict(model.named_modules(remove_duplicate=False))
        layers = [name for name, module in modules.items() if name and weight_names(module)]
        checkpoint = integration.prepare_to_save(model, checkpoint)
        refuse(_NOTHING_CONVERTED, self._missing(checkpoint))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "pattern .* has no effect", UserWarning)  # a fault, as in `_schemes`
            try:
                self.loading = Loading(model, checkpoint, plan)
            except UserWarning as overruled:
                refuse(_NOTHING_CONVERTED, [str(overruled)])
        refuse(_NOTHING_CONVERTED, ["the plan quantizes no layer"] * (not self.loading.layers))
        self.rest = self.loading.rest
        self.quantized = list(self.loading.layers)
        self.left_alone = [name for name in layers if name not in self.loading.layers]
        self.count = len(self.rest) + len(self.quantized)

    def _missing(self, checkpoint: Checkpoint) -> list[str]:
        present = {*checkpoint.tensors, *checkpoint.weights}
        present |= {
            name for names in tied_names(self.model, self.state) if present.intersection(names) for name in names
        }
        absent = [name for name in self.state if name not in present and not is_optional(self.model, name)]
        return [f"{name!r} is in {type(self.model).__name__} but not in the checkpoint" for name in absent]

    def entries(self, device: str) -> Iterator[Entries]:
        for name, source in self.rest.items():
            value = value_of(source)
            if name in self.state and (fault := tensor_fault(name, value, self.state[name])):
                raise ValueError(fault)
            yield {name: value}
        for name, layer in self.loading.new_layers(dict.fromkeys(self.quantized, device)):
            self.descriptions[f"{name}.{SCHEME_KEY}"] = description(layer)
            parts: Entries = {SCHEME_KEY: stored_scheme(layer.scheme)}
            for key, value in (*layer.named_parameters(), *layer.named_buffers()):
                value = unwrapped(value)
                parts[key] = value.plain().to("cpu") if isinstance(value, QTensor) else value.detach().cpu()
            yield {f"{name}.{key}": value for key, value in parts.items()}

    def write(self, entries: Entries, file: Path) -> list[str]:
        tensors: dict[str, torch.Tensor] = {}
        for name, value in entries.items():
            tensors |= stored_weight(name, value) if isinstance(value, QTensor) else {name: value}
        stored = self.integration.stored_names(
            self.model, [name for name in tensors if name in self.state or name not in self.rest]
        )
        renamed = {stored.get(name, name): tensor for name, tensor in tensors.items()}
        write_tensors(renamed, file, {})
        return list(renamed)

    def finish(self, folder: Path) -> None:
        """Writes the config, and checks that every name leads back to its place in the model."""
        stored = self.integration.stored_names(self.model, list(self.descriptions))
        groups = groups_of({module_of(stored[key]): self.descriptions[key] for key in stored})
        unused = [name for name in self.rest if name not in self.state and not is_spare(self.model, name)]
        config = self.config | {"quantization_config": Config(groups=groups, unused=unused or None).to_dict()}
        config.pop("transformers_weights", None)  # the source's own file name
        if "_class_name" not in config and not config.get("dtype") and not config.get("torch_dtype"):
            config["dtype"] = str(self.model.config.dtype).removeprefix("torch.")  # or it is guessed from a scale's
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        written = self.integration.in_model_names(self.model, open_checkpoint(Shards.at(folder)))
        refuse("nothing was converted, since the result would not load", self._missing(written))


def names_a_model(shards: Shards) -> bool:
    config = shards.document()
    return "_class_name" in config or bool(config.get("model_type") and config.get("architectures"))


def for_model(shards: Shards, checkpoint: Checkpoint, plan: Plan, trust_remote_code: bool) -> ByModel:
    config, sizes = shards.document(), Counter[torch.dtype]()
    library = "diffusers" if "_class_name" in config else "transformers"
    for tensor in shards.tensors.values():
        sizes[tensor.dtype] += tensor.numel()
    try:
        integration = import_module(f"narrowgemm.integrations.{library}")
        model = integration.empty_model(shards, max(FLOATS[::-1], key=sizes.__getitem__), trust_remote_code)
    except Exception as error:  # a config and a model's constructor may raise anything
        advice = "--trust-remote-code runs the folder's own code, and " * (
            "auto_map" in config and not trust_remote_code
        )
        raise ValueError(
            f"{library} could not build the model of config.json, which says what its layers are "
            f"({type(error).__name__}: {' '.join(str(error).split())}); {advice}--by-name converts without the model"
        ) from None
    return ByModel(integration, model, shards, checkpoint, plan)
