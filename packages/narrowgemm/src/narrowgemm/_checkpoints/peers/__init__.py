"""Other projects' checkpoints. Each layer comes with exactly its stored values, or is refused with the cause."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ..documents import field
from ..shards import FLOAT_TYPES, Shards
from ..weights import StoredWeight, Weight, check_finite, loaded_size
from .block_fp8 import BlockFp8
from .compressed_tensors import CompressedTensors
from .gpt_oss import take_experts
from .gptq import Awq, Gptq
from .layer import CACHE_SCALES, Peer, StoredLayer, Tensors, named_like_embedding
from .modelopt import ModelOpt
from .quark import Quark

_PEERS: dict[str, type[Peer]] = {
    "quark": Quark,
    "compressed-tensors": CompressedTensors,
    "fp8": BlockFp8,
    "mxfp8": BlockFp8,
    "gptq": Gptq,
    "awq": Awq,
    "modelopt": ModelOpt,
}
METHODS = (*_PEERS, "mxfp4")
__all__ = ["CACHE_SCALES", "METHODS", "named_like_embedding", "quantization_config", "take_peer_weights"]

_SIGNS_OF_QUANTIZING = {"weight_scale", "weight_scale_inv", "weight_packed", "qweight", "input_rotation"}


def quantization_config(shards: Shards) -> Mapping[str, Any] | None:
    """From config.json, or from the file in which older releases of ModelOpt and AutoGPTQ keep it."""
    config = shards.document()
    places = (config, field(config, "text_config", dict, {}))
    found = (field(place, key, dict, None) for place in places for key in ("quantization_config", "compression_config"))
    if (own := next(filter(None, found), None)) or not quantized_layers(shards.tensors):
        return own
    if modelopt := field(shards.document("hf_quant_config.json"), "quantization", dict, None):
        return {"quant_method": "modelopt", **modelopt}
    gptq = shards.document("quantize_config.json")
    return {"quant_method": "gptq", **gptq} if gptq else None


def quantized_layers(tensors: Tensors) -> list[str]:
    """The layers whose tensors look like a peer's quantized ones."""
    found: dict[str, None] = {}
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        if layer and (part in _SIGNS_OF_QUANTIZING or (part == "weight" and tensor.dtype not in FLOAT_TYPES)):
            found[layer] = None
    return list(found)


def _peer(config: Mapping[str, Any] | None, first_layer: str) -> Peer:
    if config is None:
        raise ValueError(
            f"layer {first_layer!r} is quantized, but there is no config.json with a quantization_config to say how; "
            "name the checkpoint's whole folder"
        )
    method = field(config, "quant_method", str).lower()
    if method not in _PEERS:
        raise ValueError(f"layer {first_layer!r} is quantized by {method!r}; only {', '.join(_PEERS)} layers are read")
    return _PEERS[method](config)


def _take_parts(tensors: Tensors, layers: list[str]) -> dict[str, Tensors]:
    """Removes everything below each layer's name, but for its bias and the KV cache's scales."""
    parts: dict[str, Tensors] = {layer: {} for layer in layers}
    for name in list(tensors):
        layer = name.rpartition(".")[0]
        while layer and layer not in parts:
            layer = layer.rpartition(".")[0]
        if layer and (part := name[len(layer) + 1 :]) not in ("bias", *CACHE_SCALES):
            parts[layer][part] = tensors.pop(name)
    return parts


def _read_layer(peer: Peer, name: str, parts: Tensors) -> Weight:
    layer = StoredLayer(name, parts)
    weight = peer.read(layer)
    layer.refuse_zero_points("input_zero_point")
    if layer.left:
        raise ValueError(f"it has {' and '.join(sorted(layer.left))}, which its scheme in the config does not use")
    return check_finite(weight)


def take_peer_weights(tensors: dict[str, torch.Tensor], config: Mapping[str, Any] | None) -> dict[str, StoredWeight]:
    """Removes the quantized weights from `tensors`, and gives each under the name `<layer>.weight`."""
    weights, layers = take_experts(tensors), quantized_layers(tensors)
    if layers:
        peer = _peer(config, layers[0])
        peer.tidy(tensors, layers)
        for name, parts in _take_parts(tensors, layers).items():
            weights[f"{name}.weight"] = StoredWeight(
                partial(_read_layer, peer, name, parts), loaded_size(parts.values())
            )
    if config is not None and not weights:
        raise ValueError(
            f"the config says that {config.get('quant_method')!r} quantized it, but no tensor is a quantized weight"
        )
    return weights
