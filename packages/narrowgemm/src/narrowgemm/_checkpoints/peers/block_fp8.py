"""Checkpoints whose `quant_method` is "fp8" or "mxfp8": DeepSeek's block scales, one scale per tensor, or MX scales."""

from functools import cached_property

from narrowgemm_formats import Format

from ..documents import choice, field, names
from ..weights import Weight
from .layer import Peer, StoredLayer, block_of, unquantized_by, weight_of, with_activations


class BlockFp8(Peer):
    @cached_property
    def _static(self) -> bool:
        return choice(self.config, "activation_scheme", ("dynamic", "static")) == "static"

    @cached_property
    def _unquantized(self) -> dict[str, str]:
        """Each such layer, with the key that lists it."""
        return {name: key for key in ("modules_to_not_convert", "ignored_layers") for name in names(self.config, key)}

    @cached_property
    def _formats(self) -> tuple[Format, Format]:
        """Of the activations and of the weights."""
        choice(self.config, "fmt", ("e4m3",))
        per_tensor, sizes = Format.of("fp8_tensor"), field(self.config, "weight_block_size", list, None)
        if self.config["quant_method"].lower() == "mxfp8":
            return Format.of("mxfp8"), Format.of("mxfp8")
        if sizes is None:
            return per_tensor, per_tensor
        weights = Format(element="e4m3fn", scale="float32", block=block_of(sizes))
        scale = "e8m0" if choice(self.config, "scale_fmt", ("float", "ue8m0")) == "ue8m0" else "float32"
        return per_tensor if self._static else Format(
            element="e4m3fn", scale=scale, block=(1, weights.block[1])
        ), weights

    def read(self, layer: StoredLayer) -> Weight:
        if layer.name in self._unquantized:
            raise unquantized_by(self._unquantized[layer.name])
        activations, weights = self._formats
        multiplier = layer.scale(layer.either("weight_scale_inv", "weight_scale", "scale"), weights)  # despite the name
        q = weight_of(layer.data("weight", weights), multiplier, weights)
        input_scale = layer.number(layer.either("input_scale", "activation_scale")) if self._static else None
        return with_activations(q, activations, input_scale)
