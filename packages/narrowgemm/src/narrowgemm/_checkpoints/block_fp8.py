"""Checkpoints whose `quant_method` is "fp8": DeepSeek's block scales, or one scale per tensor."""

from narrowgemm_formats import Format

from .._tensor.qtensor import QTensor
from ..nn import Scheme
from .documents import field, names
from .peer_layer import Peer, StoredLayer, block_of, static, unquantized_by, weight_of


class BlockFp8(Peer):
    def _choice(self, key: str, options: tuple[str, ...]) -> str:
        value: str = field(self.config, key, str, options[0])
        if value not in options:
            raise ValueError(f"the config's {key!r} is {value!r}; only {' and '.join(options)} can be read")
        return value

    def read(self, layer: StoredLayer) -> tuple[QTensor, Scheme]:
        for key in ("modules_to_not_convert", "ignored_layers"):
            if layer.name in names(self.config, key):
                raise unquantized_by(key)
        self._choice("fmt", ("e4m3",))
        fixed = static(self._choice("activation_scheme", ("dynamic", "static")) == "static")
        sizes = field(self.config, "weight_block_size", list, None)
        weights = activations = Format.of("fp8_tensor")
        if sizes is not None:
            weights = Format(element="e4m3fn", scale="float32", block=block_of(sizes))
        if sizes is not None and not fixed:
            scale = "e8m0" if self._choice("scale_fmt", ("float", "ue8m0")) == "ue8m0" else "float32"
            activations = Format(element="e4m3fn", scale=scale, block=(1, weights.block[1]))
        part = "weight_scale_inv" if sizes or "weight_scale_inv" in layer.left else "weight_scale"
        multiplier = layer.scale(part, weights)  # despite the name
        return weight_of(layer.data("weight", weights), multiplier, weights), Scheme(activations, weights, **fixed)
