"""Opening any checkpoint: ours or a peer's, one file or many."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..nn import Scheme
from ..nn._plan import refuse
from ..nn._stored import SCHEME_KEY
from . import documents
from .block_fp8 import BlockFp8
from .compressed_tensors import CompressedTensors
from .gpt_oss import expert_parts, read_experts
from .native import StrPath, Value, is_native, read_native
from .peer_layer import CACHE_SCALES, Peer, StoredLayer
from .quark import Quark
from .shards import FLOAT_TYPES, Shards

_PEERS: dict[str, type[Peer]] = {"quark": Quark, "compressed-tensors": CompressedTensors, "fp8": BlockFp8}
_SIGNS_OF_QUANTIZING = {"weight_scale", "weight_scale_inv", "weight_packed", "qweight"}


@dataclass
class Checkpoint:
    """`schemes` are those that a peer's config declares. `experts` are stacks that a model holds as `[E, K, N]`."""

    tensors: dict[str, Value] = field(default_factory=dict)
    schemes: dict[str, Scheme] = field(default_factory=dict)
    experts: list[str] = field(default_factory=list)


def quantization_config(shards: Shards) -> Mapping[str, Any] | None:
    config = shards.config()
    places = (config, documents.field(config, "text_config", dict, {}))
    found = (
        documents.field(p, key, dict, None) for p in places for key in ("quantization_config", "compression_config")
    )
    return next(filter(None, found), None)


def quantized_layers(shards: Shards) -> dict[str, list[str]]:
    """The layers whose tensors look like a peer's quantized ones, each with the last parts of those names."""
    parts, found = defaultdict(list), []
    for name, header in shards.headers.items():
        layer, _, part = name.rpartition(".")
        parts[layer].append(part)
        if part in _SIGNS_OF_QUANTIZING or (part == "weight" and header.dtype not in FLOAT_TYPES):
            found.append(layer)
    return {layer: parts[layer] for layer in found if layer and SCHEME_KEY not in parts[layer]}


def _peer(config: Mapping[str, Any] | None, first_layer: str) -> Peer:
    if config is None:
        raise ValueError(
            f"layer {first_layer!r} is quantized, but there is no config.json with a quantization_config to say how; "
            "name the checkpoint's whole folder"
        )
    method = documents.field(config, "quant_method", str)
    if method not in _PEERS:
        raise ValueError(f"layer {first_layer!r} is quantized by {method!r}; only {', '.join(_PEERS)} layers are read")
    return _PEERS[method](config)


def _read_layer(peer: Peer, layer: StoredLayer, into: Checkpoint) -> None:
    into.tensors[f"{layer.name}.weight"], into.schemes[layer.name] = peer.read(layer)
    layer.refuse_zero_points("input_zero_point")
    if into.schemes[layer.name].input_scale is not None:
        scale = layer.take("input_scale", ["BF16", "F16", "F32"]).float()
        if scale.numel() != 1:
            raise ValueError(f"its input_scale has shape {list(scale.shape)}, but the config implies one number")
        into.tensors[f"{layer.name}.input_scale"] = scale.reshape(1)
    for part in layer.left & {"bias", *CACHE_SCALES}:
        into.tensors[f"{layer.name}.{part}"] = layer.take(part)
    if layer.left:
        raise ValueError(f"it has {' and '.join(sorted(layer.left))}, which its scheme in the config does not use")


def _read_peer(shards: Shards) -> Checkpoint:
    config, layers, experts = quantization_config(shards), quantized_layers(shards), expert_parts(shards)
    if config is not None and not layers and not experts:
        raise ValueError(
            f"the config says that {config.get('quant_method')!r} quantized it, but no tensor is a quantized weight"
        )
    checkpoint, faults = Checkpoint(experts=list(experts)), []
    peer = _peer(config, next(iter(layers))) if layers else None
    for name in (*layers, *experts):
        try:
            if peer is not None and name in layers:
                _read_layer(peer, StoredLayer(shards, name, layers[name]), checkpoint)
            else:
                checkpoint.tensors[f"{name}.weight"] = read_experts(shards, *experts[name])
        except (TypeError, ValueError) as error:
            faults.append(f"layer {name!r}: {error}")
    refuse("some layers cannot be read", faults)
    taken = {part for pair in experts.values() for part in pair}
    rest = [name for name in shards.headers if name not in taken and name.rpartition(".")[0] not in layers]
    checkpoint.tensors |= {name: shards.read(name) for name in rest}
    return checkpoint


def read_checkpoint(path: StrPath) -> Checkpoint:
    shards = Shards.at(Path(path))
    try:
        return Checkpoint(read_native(shards)) if is_native(shards) else _read_peer(shards)
    except ValueError as error:
        if str(path) in str(error):
            raise
        raise ValueError(f"{str(path)!r}: {error}") from None


def load(path: StrPath) -> dict[str, Value]:
    """The tensors of a file from `save`, or of a checkpoint's folder, on the CPU and in plain layouts.

    A peer's quantized layer comes as the QTensor `<layer>.weight`, and a static scale as `<layer>.input_scale`.
    """
    return read_checkpoint(path).tensors
