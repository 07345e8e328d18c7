"""NVIDIA ModelOpt's exported checkpoints."""

from typing import NamedTuple

from narrowgemm_formats import Format

from ..documents import field
from ..weights import Weight
from .layer import Peer, StoredLayer, weight_of, with_activations


class _Algorithm(NamedTuple):
    activations: str | None
    weights: str
    static: bool = False


_ALGORITHMS = {
    "FP8": _Algorithm("fp8_tensor", "fp8_tensor", static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm("fp8_row", "fp8_row"),
    "MXFP8": _Algorithm("mxfp8", "mxfp8"),
    "NVFP4": _Algorithm("nvfp4", "nvfp4", static=True),
    "W4A16_NVFP4": _Algorithm(None, "nvfp4"),
}


class ModelOpt(Peer):
    def _algorithm(self, layer: str) -> _Algorithm:
        name = field(self.config, "quant_algo", str).upper()
        if name == "MIXED_PRECISION":  # lists layers, or whole modules of experts
            listed = field(self.config, "quantized_layers", dict)
            while layer and layer not in listed:
                layer = layer.rpartition(".")[0]
            if not layer:
                raise ValueError("its tensors are quantized, but the config's 'quantized_layers' does not list it")
            name = field(listed[layer], "quant_algo", str).upper()
        if name not in _ALGORITHMS:
            raise ValueError(f"its quant_algo is {name!r}; only {', '.join(_ALGORITHMS)} can be read")
        return _ALGORITHMS[name]

    def read(self, layer: StoredLayer) -> Weight:
        algorithm = self._algorithm(layer.name)
        format = Format.of(algorithm.weights)
        data, scale = layer.data("weight", format), layer.scale("weight_scale", format)
        q = weight_of(data, scale, format, global_scale=layer.number("weight_scale_2") if format.global_scale else None)
        if algorithm.activations is None:
            layer.left.pop("input_scale", None)  # some weight-only exports keep one
        return with_activations(q, algorithm.activations, layer.number("input_scale") if algorithm.static else None)
