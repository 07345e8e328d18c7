"""The quantization methods that vLLM's linear layers and experts call.

Once a layer is loaded, its parameters are replaced by those of the prepared weight. When vLLM reloads weights, it puts
the first ones back, has them processed again, and copies the result into the prepared ones, which its CUDA graphs read.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

import narrowgemm as ng
from narrowgemm import Format, QTensor
from narrowgemm._ops.linear import LinearOptions, linear
from narrowgemm._ops.warm_up import LayerWork, MoeWork
from narrowgemm._tensor.qtensor import in_layout
from narrowgemm.nn import Scheme

from . import vllm_internals
from .fusion import NormFusion
from .sources import Floats, Foreign
from .stored import Stored

Source = Floats | Foreign | Stored


def _activations(scheme: Scheme) -> Format | None:
    return None if scheme.activations is None else Format.of(scheme.activations)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"narrowgemm cannot serve {name}: {error}") from error


def _replace_parameters(layer: Any, old: Sequence[str], new: Mapping[str, torch.Tensor | None]) -> None:
    for name in old:
        delattr(layer, name)
    for name, tensor in new.items():
        layer.register_parameter(name, None if tensor is None else torch.nn.Parameter(tensor, requires_grad=False))


def _named_parts(stem: str, q: QTensor) -> dict[str, torch.Tensor | None]:
    """Only the data keeps vLLM's name, by which it finds a layer's device and offloads it.

    A model that reads the scales by itself then fails, where it would misread them.
    """
    scales = {f"{stem}narrowgemm_{part}": getattr(q, part) for part in ("scale", "zero_point", "global_scale")}
    return {f"{stem}weight": q.data} | scales


def _own_parameters(layer: Any) -> list[str]:
    return [name for name, _ in layer.named_parameters(recurse=False)]


class NarrowgemmLinear(vllm_internals.LinearMethod):
    """`format` is the weight's as it is served. If it `may_gate`, its kernel can gate one half by the other."""

    def __init__(self, source: Source, format: Format, may_gate: bool) -> None:
        super().__init__(source.method if isinstance(source, Foreign) else None, isinstance(source, Floats))
        self.source, self.format, self.may_gate, scheme = source, format, may_gate, source.scheme
        self.layout: str | None = None
        self._options = LinearOptions(
            activations=_activations(scheme),
            rounding=scheme.activation_rounding,
            fast_accum=scheme.fast_accum,
            batch_invariant=scheme.batch_invariant,
            hadamard=source.hadamard,
        )

    def apply_in_epilogue(self, gate: ng.Gate) -> None:
        """Before the weight is loaded. The output is then half as wide."""
        self._options = self._options._replace(gate=gate)

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *sizes: Any, **more: Any
    ) -> None:
        before, self._widths = _own_parameters(layer), output_partition_sizes
        if isinstance(self.source, Stored):
            self.source.create_linear(layer, self._widths, input_size_per_partition, more["weight_loader"])
        else:
            super().create_weights(layer, input_size_per_partition, output_partition_sizes, *sizes, **more)
        self._loaded_names = [name for name in _own_parameters(layer) if name not in before]
        vllm_internals.add_graph_pass(NormFusion)

    def process(self, layer: Any) -> None:
        with _naming(layer.prefix):
            weight, input_scale, multiplier = self.source.read(layer, "", self._widths, self.format)
            if self.layout is None:
                activations = self._options.activations or layer.params_dtype
                weight = ng.prepare(weight, activations=activations, gate=self._options.gate)
            else:
                weight = in_layout(weight, self.layout)
        self.layout, self._shape = weight.layout, None if weight.layout == "plain" else tuple(weight.shape)
        inputs = {"narrowgemm_input_scale": input_scale, "narrowgemm_input_multiplier": multiplier}
        _replace_parameters(layer, self._loaded_names, _named_parts("", weight) | inputs)
        if isinstance(self.source, Stored):  # a reload brings real weights
            self.source = replace(self.source, dummies=False)

    def _weight(self, layer: Any) -> QTensor:
        assert self.layout is not None
        zero_point, global_scale = layer.narrowgemm_zero_point, layer.narrowgemm_global_scale
        return QTensor(
            layer.weight, layer.narrowgemm_scale, self.format, self.layout, self._shape, zero_point, global_scale
        )

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        scale, multiplier = layer.narrowgemm_input_scale, layer.narrowgemm_input_multiplier
        return linear(x, self._weight(layer), bias, scale, multiplier, self._options)

    def work(self, layer: Any) -> list[LayerWork]:
        """The calls that serving can make."""
        tensors = vllm_internals.applied_bias(layer), layer.narrowgemm_input_scale, layer.narrowgemm_input_multiplier
        work = LayerWork(self._weight(layer), *tensors, self._options, layer.params_dtype)
        fuses = self._options.activations is not None and not self._options.batch_invariant
        return [work, work._replace(normed=True)] if fuses and vllm_internals.may_follow_norm(layer) else [work]


class NarrowgemmExperts(vllm_internals.ExpertsMethod):
    def __init__(self, layer: Any, source: Source, format: Format, gate: ng.Gate) -> None:
        super().__init__(layer, source.method if isinstance(source, Foreign) else None, isinstance(source, Floats))
        self.source, self.format, self._gate = source, format, gate
        self._experts: ng.Experts | None = None

    @property
    def layout(self) -> tuple[str, str] | None:
        return None if self._experts is None else (self._experts.gate_up.layout, self._experts.down.layout)

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, intermediate_size_per_partition: int, **more: Any
    ) -> None:
        before, sizes = _own_parameters(layer), (num_experts, hidden_size, intermediate_size_per_partition)
        if isinstance(self.source, Stored):
            self.source.create_experts(layer, *sizes, more["params_dtype"])
        else:
            self.create_parameters(layer, sizes, **more)
        self._loaded_names = [name for name in _own_parameters(layer) if name not in before]
        self._widths = {"w13_": [intermediate_size_per_partition] * 2, "w2_": [hidden_size]}

    def _prepared(self, layer: Any) -> ng.Experts:
        scheme, static = self.source.scheme, self.source.scheme.input_scale is not None
        first, second = (self.source.read(layer, stem, widths, self.format) for stem, widths in self._widths.items())
        experts = ng.prepare_experts(
            replace(first.weight, hadamard=self.source.hadamard),
            replace(second.weight, hadamard=self.source.hadamard),
            activations=_activations(scheme) or layer.params_dtype,
            gate=self._gate,
            gate_up_bias=getattr(layer, "w13_bias", None),
            down_bias=getattr(layer, "w2_bias", None),
            input_scales=[first.input_scale, second.input_scale] if static else None,  # type: ignore[list-item]
        )
        if self.layout is None:
            return experts
        gate_up, down = map(in_layout, (experts.gate_up, experts.down), self.layout)
        return replace(experts, gate_up=gate_up, down=down)

    def process(self, layer: Any) -> None:
        with _naming(layer.layer_name):
            experts = self._prepared(layer)
        first_scale, second_scale = experts.input_scales or (None, None)
        tensors = _named_parts("w13_", experts.gate_up) | _named_parts("w2_", experts.down)
        tensors |= {"w13_narrowgemm_bias": experts.gate_up_bias, "w2_narrowgemm_bias": experts.down_bias}
        tensors |= {"w13_narrowgemm_input_scale": first_scale, "w2_narrowgemm_input_scale": second_scale}
        _replace_parameters(layer, self._loaded_names, tensors)
        vllm_internals.skip_other_ranks_experts(layer, self._loaded_names)
        if self._experts is None:
            parameters = {id(tensor): getattr(layer, name) for name, tensor in tensors.items()}
            self._experts = experts.map(lambda tensor: parameters[id(tensor)])

    def _options(self, layer: Any) -> dict[str, Any]:
        return {
            "expert_map": layer.expert_map,
            "weight_input": layer.apply_router_weight_on_input,
            "fast_accum": self.source.scheme.fast_accum,
            "batch_invariant": self.source.scheme.batch_invariant,
        }

    def apply(self, layer: Any, x: torch.Tensor, topk_weights: Any, topk_ids: Any, *_: Any, **__: Any) -> torch.Tensor:
        """vLLM runs the shared experts itself."""
        assert self._experts is not None
        return ng.moe(x, self._experts, topk_ids, topk_weights, **self._options(layer))

    def work(self, layer: Any) -> list[MoeWork]:
        assert self._experts is not None
        types = (layer.params_dtype, self.topk_indices_dtype, torch.float32)
        return [MoeWork(self._experts, layer.top_k, *types, self._options(layer))]
