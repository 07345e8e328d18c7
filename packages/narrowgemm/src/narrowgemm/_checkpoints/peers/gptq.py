"""GPTQ and AWQ checkpoints: `qweight`, `scales` and `qzeros`, with unsigned codes packed in int32 words."""

from collections.abc import Mapping
from typing import Any

import torch

from narrowgemm_formats import Format

from ..documents import choice, field
from ..weights import Weight
from .layer import Peer, StoredLayer, int4_data_across, matches_expression, unpacked_int4, weight_of, with_activations


def _format(config: Mapping[str, Any], widths: tuple[int, ...]) -> Format:
    bits, size = field(config, "bits", int), field(config, "group_size", int, 128)
    if bits not in widths:
        raise ValueError(f"its weights are {bits}-bit, which is not supported")
    return Format(element=f"int{bits}", scale="float32", block=(1, None if size == -1 else size))


def _scales(layer: StoredLayer, format: Format) -> torch.Tensor:
    scales = layer.scale("scales", format)
    if scales.ndim != 2:
        raise ValueError(f"its scales have shape {list(scales.shape)}; they should be [groups, N]")
    return scales.T


class Gptq(Peer):
    def _layer_config(self, name: str) -> Mapping[str, Any]:
        """GPTQModel's `dynamic` overrides the config by expressions, of which the first match wins."""
        overrides = field(self.config, "dynamic", dict, {})
        matches = (key for key in overrides if matches_expression(name, key.removeprefix("+:"), ""))
        return {**self.config, **next((field(overrides, key, dict, {}) for key in matches), {})}

    def read(self, layer: StoredLayer) -> Weight:
        config = self._layer_config(layer.name)
        version = choice(
            config, "checkpoint_format" if "checkpoint_format" in config else "format", ("gptq", "gptq_v2")
        )
        format = _format(config, (4, 8))
        words, zeros = layer.take("qweight", [torch.int32], 2), layer.take("qzeros", [torch.int32], 2)
        scales = _scales(layer, format)
        if version == "gptq":  # stores each zero point less one
            zeros = zeros + (0x11111111 if format.element == "int4" else 0x01010101)
        codes = words.T.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        if format.element == "int4":
            data, zero_point = codes ^ 0x88, unpacked_int4(zeros, "compressed_tensors", (len(zeros), len(scales)))
        else:
            data, zero_point = (codes ^ 0x80).view(torch.int8), (zeros.view(torch.uint8) ^ 0x80).view(torch.int8)
        q = weight_of(data, scales, format, zero_point.T)
        if field(config, "desc_act", bool, False) and format.block[1] and "g_idx" not in layer.left:
            raise ValueError("the config says that it is in act-order (desc_act), but its g_idx is missing")
        layer.refuse_act_order("g_idx", q)
        return with_activations(q, None)


class Awq(Peer):
    def read(self, layer: StoredLayer) -> Weight:
        choice(self.config, "version", ("gemm",))
        choice(self.config, "format", ("gemm",))
        format = _format(self.config, (4,))
        words, zeros = layer.take("qweight", [torch.int32], 2), layer.take("qzeros", [torch.int32], 2)
        scales = _scales(layer, format)
        data = int4_data_across(words, "awq", len(scales))
        zero_point = unpacked_int4(zeros, "awq", (len(scales), len(zeros)))
        return with_activations(weight_of(data, scales, format, zero_point), None)
