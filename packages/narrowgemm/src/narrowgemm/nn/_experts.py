"""The quantized twin of transformers' stacked experts."""

from typing import Any

import torch
from torch import Tensor

from narrowgemm_formats import Format
from narrowgemm_reference import Gate

from .._ops.arguments import check_gate
from .._ops.moe import moe
from .._ops.prepare import check_expert_weights, checked_input_scales
from .._tensor.dtypes import FLOATS, check_tensor
from .._tensor.experts import Experts as PreparedExperts
from .._tensor.qtensor import QTensor
from ._float_experts import block_ids, gradients
from ._func import LayerFunction, in_transform
from ._module import QuantizedModule, autocast_type, checked_weight, float_type
from ._parameter import QuantizedWeight
from ._scheme import CALIBRATED, Scheme
from ._weight import Recipe


class _StraightThrough(LayerFunction):
    """The layer's result, with the gradients of float experts that have the dequantized weights."""

    @staticmethod
    def forward(x: Tensor, ids: Tensor, weights: Tensor, *held: Any) -> Any:
        *parameters, layer = held
        return layer._product(x, ids, weights, *parameters)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.layer = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, ids, weights, gate_up, down, *biases = ctx.saved_tensors
        if ctx.needs_input_grad[3] or ctx.needs_input_grad[4]:
            raise ctx.layer._no_weight_gradient()
        if type(gate_up) is not QuantizedWeight:
            raise NotImplementedError(f"{ctx.layer._label} has no gradients under torch.func; use torch.autograd")
        found = gradients(grad, x, ids, weights, (gate_up.qtensor, down.qtensor), tuple(biases), ctx.layer.gate)
        of_x, of_weights, *of_biases = [
            None if of is None else gradient.to(of.dtype)
            for gradient, of in zip(found, (x, weights, *biases), strict=True)
        ]
        return of_x, None, of_weights, None, None, *of_biases, None


class Experts(QuantizedModule):
    """For each token, the sum over its slots of `weight * down(gate(gate_up(x)))`, through `narrowgemm.moe`.

    `gate_up` is `[E, 2I, H]` and `down` is `[E, H, I]`, in one format. `input_scales` has a static scale for each of
    the two products. With `transposed`, the parameters stand for `[E, H, 2I]` and `[E, I, H]`, as gpt-oss's do. The
    other options are those of `Linear`.
    """

    weight_names = ("gate_up_proj", "down_proj")
    scale_name = "input_scales"
    gate_up_proj: QuantizedWeight
    down_proj: QuantizedWeight
    gate_up_proj_bias: torch.nn.Parameter | None
    down_proj_bias: torch.nn.Parameter | None
    input_scales: Tensor | None

    def __init__(
        self,
        gate_up: QTensor | Tensor,
        down: QTensor | Tensor,
        *,
        gate: Gate,
        activations: Format | str | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        input_scales: Any = None,
        weight_rounding: str | None = None,
        fast_accum: bool = False,
        batch_invariant: bool = False,
        dtype: torch.dtype | None = None,
        transposed: bool = False,
    ) -> None:
        first, second = checked_weight("gate_up", gate_up, "E, 2I, H"), checked_weight("down", down, "E, H, I")
        if first.format != second.format:
            raise ValueError(f"gate_up is {first.format} but down is {second.format}; use one format")
        super().__init__(
            Scheme(
                activations,
                first.format,
                input_scale=None if input_scales is None else CALIBRATED,
                weight_rounding=weight_rounding,
                fast_accum=fast_accum,
                batch_invariant=batch_invariant,
            )
        )
        dtype, self.gate = float_type(dtype, gate_up_bias), gate
        scales = None if input_scales is None else self._checked_scales(input_scales, 2).to(first.device)
        check_gate(gate)
        check_expert_weights(first, second, self.activations or dtype)
        checked_input_scales(scales, self.activations or dtype, first.device)
        self.is_transposed = transposed
        self.num_experts, self.hidden_dim, self.intermediate_dim = second.shape
        self._add_weight("gate_up_proj", first, Recipe(self.activations, weight_rounding, gate, transposed), dtype)
        self._add_weight("down_proj", second, Recipe(self.activations, weight_rounding, None, transposed), dtype)
        self._add_bias("gate_up_proj_bias", gate_up_bias, first)
        self._add_bias("down_proj_bias", down_bias, second)
        self.register_buffer("input_scales", scales)

    @property
    def prepared(self) -> PreparedExperts:
        """What `narrowgemm.moe` and `narrowgemm.shard` take. It shares this layer's memory."""
        return self._prepared_experts(*self._held(), self.gate_up_proj.dtype)

    def _held(self) -> tuple[QuantizedWeight, QuantizedWeight, Tensor | None, Tensor | None]:
        return self._weight("gate_up_proj"), self._weight("down_proj"), self.gate_up_proj_bias, self.down_proj_bias

    def _prepared_experts(
        self, gate_up: Any, down: Any, first_bias: Any, second_bias: Any, dtype: Any
    ) -> PreparedExperts:
        scales = self._buffers["input_scales"]
        pair = None if scales is None else (scales[:1], scales[1:])
        stacks = gate_up._storage.qtensor, down._storage.qtensor
        return PreparedExperts(*stacks, self.activations or dtype, self.gate, first_bias, second_bias, pair)

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        """`[T, H]`, with ids and weights of `[T, k]`.

        Without those two, `hidden_states` has an equal block of rows for each expert, as Llama-4 passes it.
        """
        x, held = hidden_states, self._held()
        check_tensor("hidden_states", x, FLOATS)
        if (top_k_index is None) != (top_k_weights is None):
            raise ValueError("top_k_index and top_k_weights need each other; give both")
        if top_k_index is None or top_k_weights is None:
            if x.shape[-1:] != (self.hidden_dim,) or x.numel() % (self.num_experts * self.hidden_dim):
                raise ValueError(
                    f"hidden_states has shape {list(x.shape)} and no top_k_index; give that, or "
                    f"use an equal block of rows for each expert, [{self.num_experts} * T, {self.hidden_dim}]"
                )
            x = x.reshape(-1, self.hidden_dim)
            top_k_index, top_k_weights = block_ids(x, self.num_experts), x.new_ones(x.shape[0], 1)
            if held[2] is None and held[3] is None:  # Llama-4 zeroes the rows that an expert was not chosen for
                top_k_index = torch.where((x != 0).any(-1, keepdim=True), top_k_index, -1)
        tensors = (x.to(autocast_type(x.device) or x.dtype), top_k_index, top_k_weights, *held)
        wanted = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
        if wanted or in_transform():
            y: Tensor = _StraightThrough.apply(*tensors, self)  # type: ignore[no-untyped-call]
        else:
            y = self._product(*tensors)
        return y.to(x.dtype)

    def _product(self, x: Tensor, ids: Tensor, weights: Tensor, *held: Any) -> Tensor:
        experts, scheme = self._prepared_experts(*held, x.dtype), self.scheme  # type: ignore[call-arg]
        return moe(x, experts, ids, weights, fast_accum=scheme.fast_accum, batch_invariant=scheme.batch_invariant)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_dim={self.hidden_dim}, intermediate_dim={self.intermediate_dim}, "
            f"activations={self.activations}, weights={self.scheme.weights}, gate={self.gate}"
        )
