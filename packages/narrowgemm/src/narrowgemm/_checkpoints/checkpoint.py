"""Opening any checkpoint: ours or a peer's, one file or many."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch

from .._tensor.qtensor import QTensor
from ..nn._plan import refuse
from ..nn._stored import SCHEME_KEY
from . import documents
from .native import StrPath, Value, is_native, read_native
from .peers import quantization_config, take_peer_weights
from .shards import Shards
from .state_dicts import has_schemes, take_own_weights
from .weights import Source, StoredWeight

METHOD = "narrowgemm"  # our `quant_method`
BY_NAME_STEM = "narrowgemm"  # of the files that `convert` writes without knowing the model


class Form(Enum):
    """Which of transformers' conversions lie between a checkpoint and its model."""

    ORIGINAL = auto()  # all: tensors may be renamed, stacked, split or permuted
    RENAMED = auto()  # only the names differ, as in what a quantized model's `save_pretrained` writes
    STATE_DICT = auto()  # none, wherever a name is already the model's


@dataclass
class Checkpoint:
    """Each quantized weight is under the name of the float parameter that it stands for, and the rest in `tensors`.

    Both may be views of mapped files.
    """

    tensors: dict[str, Source] = field(default_factory=dict)
    weights: dict[str, StoredWeight] = field(default_factory=dict)
    form: Form = Form.ORIGINAL
    from_peer: bool = False
    by_name: bool = False  # converted without its model


def is_ours(config: Mapping[str, Any] | None) -> bool:
    return config is not None and config.get("quant_method") == METHOD


def _form(shards: Shards, config: Mapping[str, Any] | None, by_name: bool) -> Form:
    if is_ours(config) and has_schemes(shards.tensors):
        return Form.RENAMED
    return Form.STATE_DICT if is_native(shards) and not by_name else Form.ORIGINAL


def _check_listed(shards: Shards, config: Mapping[str, Any]) -> None:
    """Saving into a used folder can leave an older file that hides the new ones."""
    stored = {name.removesuffix(f".{SCHEME_KEY}").removesuffix(".base_layer") for name in shards.tensors}
    listed = [
        name for group in documents.field(config, "groups", list, []) for name in documents.names(group, "layers")
    ]
    if absent := next((name for name in listed if name not in stored), None):
        files = next(iter(shards.metadata)).name if len(shards.metadata) == 1 else "the checkpoint"
        raise ValueError(f"layer {absent!r} is quantized by the config, but its {SCHEME_KEY} is not in {files}")


def open_checkpoint(shards: Shards, config: Mapping[str, Any] | None = None) -> Checkpoint:
    """`config` is a `quantization_config` to use in place of the folder's."""
    config, native = config or quantization_config(shards), is_native(shards)
    if config is not None and is_ours(config) and not native:
        _check_listed(shards, config)
    values: dict[str, Any] = read_native(shards) if native else dict(shards.tensors)
    by_name = native and any(file.name.startswith(BY_NAME_STEM) for file in shards.metadata)
    weights, form = take_own_weights(values), _form(shards, config, by_name)
    if weights or native or is_ours(config):
        return Checkpoint(values, weights, form, by_name=by_name)
    weights = take_peer_weights(values, config)
    return Checkpoint(values, weights, form, from_peer=bool(weights))


@contextmanager
def naming(path: StrPath) -> Iterator[None]:
    """Makes sure that an error says which checkpoint it is about."""
    try:
        yield
    except ValueError as error:
        if str(path) in str(error):
            raise
        raise ValueError(f"{str(path)!r}: {error}") from None


def _values(shards: Shards) -> Mapping[str, Any]:
    if is_native(shards):
        return read_native(shards)
    ours = has_schemes(shards.tensors)
    if ours and not is_ours(quantization_config(shards)):
        return shards.tensors  # a state dict, which comes back as it was saved
    checkpoint, faults = open_checkpoint(shards), []
    values: dict[str, Any] = dict(checkpoint.tensors)
    for name, stored in checkpoint.weights.items():
        layer = name.rpartition(".")[0]
        try:
            values[name], _, input_scale = stored.read()
        except (TypeError, ValueError) as error:
            faults.append(f"layer {layer!r}: {error}")
            continue
        if ours:
            kept = (f"{layer}.{key}" for key in (SCHEME_KEY, "input_scale", "input_scales"))
            values |= {key: shards.tensors[key] for key in kept if key in shards.tensors}
        elif input_scale is not None:
            values[f"{layer}.input_scale"] = input_scale
    refuse("some layers cannot be read", faults)
    return values


def load(path: StrPath) -> dict[str, Value]:
    """The tensors of a file from `save`, or of a checkpoint's folder, on the CPU and in plain layouts.

    A checkpoint's quantized layer comes as the QTensor `<layer>.weight`, and a static scale as `<layer>.input_scale`.
    """
    shards = Shards.at(Path(path))
    with naming(path):
        values = _values(shards)
    # Copies, so that they neither keep the files mapped nor change with them.
    return {name: x.map(torch.clone) if isinstance(x, QTensor) else x.clone() for name, x in values.items()}
