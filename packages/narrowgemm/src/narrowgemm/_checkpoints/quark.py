"""AMD Quark's exported checkpoints."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from narrowgemm_formats import Format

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

_ELEMENTS = {"fp4": "e2m1", "fp8_e4m3": "e4m3fn", "fp8_e5m2": "e5m2", "int8": "int8", "int4": "int4"}
_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4")


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or matches_expression(name, pattern)


def _format(spec: Any, what: str) -> Format:
    if isinstance(spec, list):
        raise ValueError(f"its {what} are quantized in {len(spec)} stages, which no format represents")
    dtype, qscheme, axis = field(spec, "dtype", str), field(spec, "qscheme", str), field(spec, "ch_axis", int, None)
    if dtype not in _ELEMENTS:
        why = ", whose zero points no format represents" if dtype.startswith("uint") else ", which is not supported"
        raise ValueError(f"its {what} are {dtype}{why}")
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


class Quark(Peer):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.export = field(config, "export", dict, {})
        if (kind := field(self.export, "weight_format", str, "real_quantized")) != "real_quantized":
            raise ValueError(f"the checkpoint's weight_format is {kind!r}; export it as 'real_quantized'")
        for algorithm in field(config, "algo_config", list, []):
            if online := [key for key in _ONLINE_ROTATIONS if field(algorithm, key, bool, False)]:
                raise ValueError(f"the checkpoint rotates activations as it runs ({online[0]}), which is not supported")

    def _layer_config(self, name: str) -> Any:
        if any(_matches(name, pattern) for pattern in names(self.config, "exclude")):
            raise unquantized_by("exclude")
        overrides = field(self.config, "layer_quant_config", dict, {})
        patterns = [name] * (name in overrides) + [pattern for pattern in overrides if _matches(name, pattern)]
        if patterns:
            return field(overrides, patterns[0], dict, {})
        by_type = field(self.config, "layer_type_quant_config", dict, {})
        return field(by_type, "Linear", dict, None) or field(self.config, "global_quant_config", dict)

    def read(self, layer: StoredLayer) -> tuple[QTensor, Scheme]:
        config = self._layer_config(layer.name)
        if config.get("weight") is None:
            raise unquantized_by("weight")
        cached = [*names(self.export, "kv_cache_group"), *field(self.config, "kv_cache_quant_config", dict, {})]
        if config.get("bias") or (config.get("output_tensors") and not any(_matches(layer.name, p) for p in cached)):
            raise ValueError("its bias or its outputs are quantized, which is not supported")
        weights = _format(config["weight"], "weights")
        layer.refuse_zero_points("weight_zero_point", required=_has_zero_points(config["weight"]))
        weight, inputs = self._weight(layer, weights), config.get("input_tensors")
        if inputs is None:
            return weight, Scheme(None, weights)
        activations = _format(inputs, "activations")
        if _has_zero_points(inputs):
            raise ValueError("its activations have zero points, and only symmetric formats can be represented")
        rounding = field(inputs, "scale_calculation_mode", str, "even") if activations.scale == "e8m0" else None
        fixed = static(not field(inputs, "is_dynamic", bool))
        return weight, Scheme(activations, weights, activation_rounding=rounding, **fixed)

    def _weight(self, layer: StoredLayer, format: Format) -> QTensor:
        scale, grouped = layer.scale("weight_scale", format), format.block[0] == 1 and format.block[1] is not None
        if format.element != "int4":
            if grouped and format.scale != "e8m0":
                raise ValueError(f"its weights are {format.element} in float-scaled groups, which is not supported")
            return weight_of(layer.data("weight", format), scale, format)
        words, method = layer.take("weight", ["I32"], 2), field(self.export, "pack_method", str)
        if grouped and method in ("order", "reorder") and scale.ndim == 2:
            values = unpacked_int4(words, f"quark_{method}", (scale.shape[1], len(words)))
            return weight_of(int4_data(values), scale.T, format)
        if format.block == (1, None) and method == "reorder":
            values = unpacked_int4(words, "quark_channel", (len(words), 8 * words.shape[1]))
            return weight_of(int4_data(values), scale, format)
        raise ValueError(f"{format} packed by {method!r}, with scales of shape {list(scale.shape)}, is not supported")
