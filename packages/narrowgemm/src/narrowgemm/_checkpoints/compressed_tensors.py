"""Checkpoints in the compressed-tensors format, as llm-compressor writes them."""

from collections.abc import Mapping
from typing import Any

import torch

from narrowgemm_formats import Format, ceil_div

from .._tensor.qtensor import QTensor
from ..nn import Scheme
from .documents import field, names
from .peer_layer import (
    Peer,
    StoredLayer,
    block_of,
    int4_data,
    matches_expression,
    static,
    unpacked_int4,
    unquantized_by,
    weight_of,
)

_ELEMENTS = {("float", 4): "e2m1", ("float", 8): "e4m3fn", ("int", 4): "int4", ("int", 8): "int8"}
_EXCESS = {"int4": 0x88, "int8": 0x80}  # packed integers are stored plus half their range


def _format(spec: Mapping[str, Any], what: str) -> Format:
    kind, bits, strategy = field(spec, "type", str), field(spec, "num_bits", int), field(spec, "strategy", str)
    if (kind, bits) not in _ELEMENTS:
        raise ValueError(f"its {what} are {bits}-bit {kind}, which is not supported")
    block: tuple[int | None, int | None]
    if strategy == "tensor":
        block = (None, None)
    elif strategy == ("channel" if what == "weights" else "token"):
        block = (1, None)
    elif strategy == "group":
        block = (1, field(spec, "group_size", int))
    elif strategy == "block":
        block = block_of(field(spec, "block_structure", list))
    else:
        named = " (NVFP4, with two levels of scales)" * (strategy == "tensor_group")
        raise ValueError(f"its {what} use the strategy {strategy!r}{named}, which no format represents")
    microscaled = spec.get("scale_dtype") == "torch.uint8" or (kind, bits, block) == ("float", 4, (1, 32))
    return Format(element=_ELEMENTS[kind, bits], scale="e8m0" if microscaled else "float32", block=block)


def _closeness(name: str, target: str) -> int:
    """A name beats an expression, which beats a class. Every quantized matrix is taken for a Linear."""
    return 3 if target == name else 2 if matches_expression(name, target) else int(target == "Linear")


def _packed_integers(layer: StoredLayer, format: Format) -> torch.Tensor:
    words, shape = layer.take("weight_packed", ["I32"], 2), layer.take("weight_shape", ["I64", "I32"], 1).tolist()
    if len(shape) != 2 or list(words.shape) != [shape[0], ceil_div(shape[1], 4 * format.per_byte)]:
        raise ValueError(
            f"the config contradicts its tensors: weight_packed has shape {list(words.shape)}, "
            f"which is not {format.element} of weight_shape {shape}"
        )
    data = words.view(torch.uint8)[:, : format.data_shape(shape)[1]] ^ _EXCESS[format.element]
    return data if format.element == "int4" else data.view(torch.int8)


def _data(layer: StoredLayer, format: Format) -> torch.Tensor:
    if format.element == "e2m1":
        return layer.data("weight_packed", format)
    if format.element in _EXCESS and "weight_packed" in layer.left:
        return _packed_integers(layer, format)
    if "weight_packed" in layer.left:
        raise ValueError(f"the config says {format.element}, but it has a weight_packed, which holds other types")
    if format.element != "int4":
        return layer.data("weight", format)
    values = layer.take("weight", ["I8"], 2)
    if ((values < -8) | (values > 7)).any():
        raise ValueError("the config says 4 bits, but its weight has values outside -8 to 7")
    return int4_data(values.numpy())


def _weight(layer: StoredLayer, spec: Mapping[str, Any]) -> QTensor:
    format = _format(spec, "weights")
    weight = weight_of(_data(layer, format), layer.scale("weight_scale", format), format)
    n, k = weight.shape

    def zero_points(stored: torch.Tensor) -> Any:
        if stored.dtype != torch.int32 or stored.ndim != 2:
            return stored.float()
        if format.element == "int4":
            return unpacked_int4(stored.T, "compressed_tensors", (stored.shape[1], n))
        return stored.T.contiguous().view(torch.uint8)[:, :n] ^ _EXCESS["int8"]

    layer.refuse_zero_points("weight_zero_point", not field(spec, "symmetric", bool, True), zero_points)
    in_order = torch.arange(k) // (format.block[1] or max(k, 1))
    if "weight_g_idx" in layer.left and not torch.equal(layer.take("weight_g_idx").long(), in_order):
        raise ValueError("its columns are grouped out of order (weight_g_idx), which no format represents")
    return weight


class CompressedTensors(Peer):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        if field(config, "transform_config", dict, {}):
            raise ValueError("the checkpoint has a transform_config, such as a rotation, which is not supported")
        if (sparse := field(field(config, "sparsity_config", dict, {}), "format", str, "dense")) != "dense":
            raise ValueError(f"the checkpoint is stored as {sparse!r}, and sparse storage is not supported")

    def _group(self, name: str) -> Any:
        if any(_closeness(name, target) for target in names(self.config, "ignore")):
            raise unquantized_by("ignore")
        groups = field(self.config, "config_groups", dict).values()
        ranked = [(_closeness(name, target), group) for group in groups for target in names(group, "targets")]
        closest = max((closeness for closeness, _ in ranked), default=0)
        if not closest:
            raise unquantized_by("targets")
        return next(group for closeness, group in ranked if closeness == closest)

    def read(self, layer: StoredLayer) -> tuple[QTensor, Scheme]:
        group = self._group(layer.name)
        if group.get("output_activations"):
            raise ValueError("its outputs are quantized, which is not supported")
        weight, inputs = _weight(layer, field(group, "weights", dict)), field(group, "input_activations", dict, None)
        if inputs is None:
            return weight, Scheme(None, weight.format)
        activations = _format(inputs, "activations")
        if not field(inputs, "symmetric", bool, True):
            raise ValueError("its activations have zero points, and only symmetric formats can be represented")
        return weight, Scheme(activations, weight.format, **static(not field(inputs, "dynamic", bool)))
