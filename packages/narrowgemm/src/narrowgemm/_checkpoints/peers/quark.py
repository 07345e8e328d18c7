"""AMD Quark's exported checkpoints."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from narrowgemm_formats import Format

from ..._tensor.qtensor import QTensor
from ..documents import field, names
from ..weights import Weight
from .layer import (
    Peer,
    StoredLayer,
    Tensors,
    block_of,
    check_sylvester,
    int4_data,
    int4_data_across,
    matches_expression,
    rotated_in_blocks,
    unpacked_int4,
    unquantized_by,
    weight_of,
    with_activations,
)

_ELEMENTS = {"fp4": "e2m1", "fp8_e4m3": "e4m3fn", "fp8_e5m2": "e5m2", "int8": "int8", "int4": "int4"}
_QUANTIZER_PART = re.compile(r"(?<=[._])(weight|input|output)_quantizer\.(scale|zero_point)$")


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or matches_expression(name, pattern)


def _format(spec: Any, what: str) -> Format:
    if isinstance(spec, list):
        raise ValueError(f"its {what} are quantized in {len(spec)} stages, which no format represents")
    dtype, qscheme, axis = field(spec, "dtype", str), field(spec, "qscheme", str), field(spec, "ch_axis", int, None)
    if dtype not in _ELEMENTS:
        raise ValueError(f"its {what} are {dtype}, which is not supported")
    block: tuple[int | None, int | None]
    if qscheme == "per_tensor":
        block = (None, None)
    elif qscheme == "per_channel" and axis in ((0, -2) if what == "weights" else (0, 1, -2)):
        block = (1, None)
    elif qscheme == "per_group" and axis in (None, -1, 1):
        block = (1, field(spec, "group_size", int))
    elif qscheme == "per_block":
        block = block_of(field(spec, "block_size", list))
    else:
        raise ValueError(f"its {what} are scaled {qscheme} along axis {axis}, which no format represents")
    scale = field(spec, "scale_format", str, "float32")
    if scale not in ("e8m0", "float32"):
        raise ValueError(f"its {what} have {scale} scales, which are not supported")
    return Format(element=_ELEMENTS[dtype], scale=scale, block=block)


def _has_zero_points(spec: Any) -> bool:
    """Quark's float types have none, whatever `symmetric` says."""
    return spec["dtype"].startswith("int") and not field(spec, "symmetric", bool, True)


def _excluded(layer: StoredLayer) -> Weight:
    """A layer that Quark left alone is quantized only if the source was, in DeepSeek's blocks."""
    weight, scale = layer.left.get("weight"), layer.left.get(layer.either("weight_scale", "weight_scale_inv"))
    format = Format.of("fp8_block128")
    if "input_rotation" in layer.left:
        raise ValueError("its input is rotated, which only a quantized layer's may be")
    if weight is None or scale is None or weight.ndim != 2 or scale.shape != format.scale_shape(weight.shape):
        raise unquantized_by("exclude")
    scale = layer.scale(layer.either("weight_scale", "weight_scale_inv"), format)
    return with_activations(weight_of(layer.data("weight", format), scale, format), "fp8_group128")


class Quark(Peer):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.export = field(config, "export", dict, {})
        if (kind := field(self.export, "weight_format", str, "real_quantized")) != "real_quantized":
            raise ValueError(f"the checkpoint's weight_format is {kind!r}; export it as 'real_quantized'")

    def tidy(self, tensors: Tensors, layers: Sequence[str]) -> None:
        """Some exports name a scale after its quantizer. A rotation that runs with the model must be stored."""
        for name in [name for name in tensors if "_quantizer." in name]:
            tensors[_QUANTIZER_PART.sub(r"\1_\2", name)] = tensors.pop(name)
        listed = self.config.get("algo_config")
        for algorithm in [listed] if isinstance(listed, dict) else field(self.config, "algo_config", list, []):
            if field(algorithm, "r3", bool, False):
                raise ValueError("the checkpoint rotates queries and keys as it runs (r3), which is not supported")
            online = [key for key in ("online_r1_rotation", "r4") if field(algorithm, key, bool, False)]
            if online and not any(name.endswith(".input_rotation") for name in tensors):
                raise ValueError(f"the checkpoint rotates activations ({online[0]}), but stores no input_rotation")

    def _layer_config(self, name: str) -> Any:
        overrides = field(self.config, "layer_quant_config", dict, {})
        patterns = [name] * (name in overrides) + [pattern for pattern in overrides if _matches(name, pattern)]
        if patterns:
            return field(overrides, patterns[0], dict, {})
        by_type = field(self.config, "layer_type_quant_config", dict, {})
        return field(by_type, "Linear", dict, None) or field(self.config, "global_quant_config", dict)

    def read(self, layer: StoredLayer) -> Weight:
        if any(_matches(layer.name, pattern) for pattern in names(self.config, "exclude")):
            return _excluded(layer)
        config = self._layer_config(layer.name)
        if config.get("weight") is None:
            raise unquantized_by("weight")
        cached = [*names(self.export, "kv_cache_group"), *field(self.config, "kv_cache_quant_config", dict, {})]
        if config.get("bias") or (config.get("output_tensors") and not any(_matches(layer.name, p) for p in cached)):
            raise ValueError("its bias or its outputs are quantized, which is not supported")
        weights = _format(config["weight"], "weights")
        layer.refuse_zero_points("weight_zero_point", required=_has_zero_points(config["weight"]))
        q, inputs = self._weight(layer, weights), config.get("input_tensors")
        if "input_rotation" in layer.left:
            rotation = layer.take("input_rotation")
            check_sylvester("its input_rotation", rotation)
            if rotation.dtype != torch.int8:  # Quark normalizes only these
                raise ValueError("its input_rotation is a trained matrix, which is not supported")
            q = rotated_in_blocks(q, len(rotation))
        if inputs is None:
            return with_activations(q, None)
        activations = _format(inputs, "activations")
        if _has_zero_points(inputs):
            raise ValueError("its activations have zero points, which only weights may have")
        rounding = field(inputs, "scale_calculation_mode", str, "even") if activations.scale == "e8m0" else None
        input_scale = None if field(inputs, "is_dynamic", bool) else layer.number("input_scale")
        return with_activations(q, activations, input_scale, rounding)

    def _weight(self, layer: StoredLayer, format: Format) -> QTensor:
        scale, grouped = layer.scale("weight_scale", format), format.block[0] == 1 and format.block[1] is not None
        if format.element != "int4":
            if grouped and format.scale != "e8m0":
                raise ValueError(f"its weights are {format.element} in float-scaled groups, which is not supported")
            return weight_of(layer.data("weight", format), scale, format)
        words, method = layer.take("weight", [torch.int32], 2), field(self.export, "pack_method", str)
        if grouped and method in ("order", "reorder") and scale.ndim == 2:
            return weight_of(int4_data_across(words, f"quark_{method}", scale.shape[1]), scale.T, format)
        if format.block == (1, None) and method == "reorder":
            values = unpacked_int4(words, "quark_channel", (len(words), 8 * words.shape[1]))
            return weight_of(int4_data(values), scale, format)
        raise ValueError(f"{format} packed by {method!r}, with scales of shape {list(scale.shape)}, is not supported")
