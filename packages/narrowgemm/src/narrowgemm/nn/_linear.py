"""The quantized twin of `torch.nn.Linear`."""

from typing import Any

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch.compiler import is_compiling

from narrowgemm_formats import Format

from .._ops.autograd import recorded
from .._ops.gemm import gemm
from .._ops.linear import LinearOptions, linear
from .._tensor.qtensor import QTensor
from ._func import LayerFunction, in_transform
from ._module import QuantizedModule, autocast_type, checked_weight, float_type
from ._parameter import QuantizedWeight
from ._scheme import CALIBRATED, Scheme
from ._weight import Recipe


class _StraightThrough(LayerFunction):
    """A layer's product, with the gradients of a float layer that has the dequantized weight. A tangent raises."""

    @staticmethod
    def forward(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, scale: Any, options: Any, layer: Any) -> Any:
        return layer._product(x, weight, bias, scale, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, bias, _, _, ctx.layer = inputs
        ctx.save_for_backward(weight)
        ctx.dtypes = (x.dtype if isinstance(x, Tensor) else None, None if bias is None else bias.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight,), (x_dtype, bias_dtype) = ctx.saved_tensors, ctx.dtypes
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        if wants_weight:
            raise ctx.layer._no_weight_gradient()
        grad_x = grad.to(x_dtype) @ weight.to(x_dtype) if wants_x else None
        grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32).to(bias_dtype) if wants_bias else None
        return grad_x, None, grad_bias, None, None, None


class BaseLinear(QuantizedModule):
    """`Linear` and its shards. A shard is no `torch.nn.Linear`, so that peft does not take it for a whole layer."""

    weight_names = ("weight",)
    scale_name = "input_scale"
    weight: QuantizedWeight
    bias: torch.nn.Parameter
    input_scale: Tensor | None

    def __init__(
        self,
        weight: QTensor | Tensor,
        bias: Tensor | None = None,
        *,
        activations: Format | str | None = None,
        input_scale: Tensor | float | None = None,
        activation_rounding: str | None = None,
        weight_rounding: str | None = None,
        fast_accum: bool = False,
        batch_invariant: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        q, dtype = checked_weight("weight", weight, "N, K"), float_type(dtype, bias)
        super().__init__(
            Scheme(
                activations,
                q.format,
                input_scale=None if input_scale is None else CALIBRATED,
                activation_rounding=activation_rounding,
                weight_rounding=weight_rounding,
                fast_accum=fast_accum,
                batch_invariant=batch_invariant,
            )
        )
        self._add_weight("weight", q, Recipe(self.activations, weight_rounding), dtype)
        self._add_bias("bias", bias, q)
        scale = None if input_scale is None else self._checked_scales(input_scale, 1).to(q.device)
        self.register_buffer("input_scale", scale)

    def _weight_changed(self) -> None:
        q, scheme = self._blanks["weight"].qtensor, self.scheme
        self.out_features, self.in_features = q.shape
        self._same: dict[str, list[tuple[Tensor, int]]] = {}
        self._options = LinearOptions(
            activations=self.activations,
            rounding=None if scheme.input_scale is not None else scheme.activation_rounding,
            fast_accum=scheme.fast_accum,
            batch_invariant=scheme.batch_invariant,
            hadamard=q.hadamard,
        )

    @property
    def input_multiplier(self) -> Tensor | None:
        """The smoothing factors that the input's columns are multiplied by."""
        return self.weight._storage.input_multiplier

    @property
    def hadamard(self) -> int | None:
        return self._blanks["weight"].qtensor.hadamard

    def forward(self, input: Tensor | QTensor) -> Tensor:
        # Most calls are bound by the host, so this path avoids `Module.__getattr__` and the weight's tensor methods.
        parameters: dict[str, Any] = self._parameters
        weight, bias, scale = parameters.get("weight"), parameters["bias"], self._buffers["input_scale"]
        options = self._options
        if (
            type(weight) is not QuantizedWeight
            or type(input) is QTensor
            or weight._storage.qtensor.hadamard != options.hadamard
            or is_autocast_enabled("cuda" if input.is_cuda else "cpu")  # type: ignore[union-attr]
            or (is_grad_enabled() and self._wants_gradient(input, weight, bias))
            or in_transform()
        ):
            return self._multiply(input, bias, scale, options)
        storage = weight._storage
        return linear(input, storage.qtensor, bias, scale, storage.input_multiplier, options)  # type: ignore[arg-type]

    @staticmethod
    def _wants_gradient(x: Any, weight: QuantizedWeight, bias: Tensor | None) -> bool:
        return (
            (type(x) is not QTensor and x.requires_grad)
            or (bias is not None and bias.requires_grad)
            or weight.requires_grad
        )

    def _multiply(self, x: Tensor | QTensor, bias: Tensor | None, scale: Tensor | None, options: Any) -> Tensor:
        """`forward` in full."""
        weight, autocast = self._weight("weight"), autocast_type(x.device)
        options = options._replace(hadamard=weight.qtensor.hadamard)  # `functional_call` may bring another rotation
        if isinstance(x, QTensor):
            self._check_quantized_input(x, weight)
            options = options._replace(out_dtype=options.out_dtype or autocast or weight.dtype)
            if recorded(x):  # `gemm` then raises in `backward`
                return self._product(x, weight, bias, scale, options)
        elif autocast is not None and x.dtype != torch.float64:
            x = x.to(autocast)
        if (is_grad_enabled() and self._wants_gradient(x, weight, bias)) or in_transform():
            return _StraightThrough.apply(x, weight, bias, scale, options, self)  # type: ignore[no-any-return,no-untyped-call]
        return self._product(x, weight, bias, scale, options)

    def _product(
        self, x: Tensor | QTensor, weight: QuantizedWeight, bias: Tensor | None, scale: Tensor | None, options: Any
    ) -> Tensor:
        storage = weight._storage
        if not isinstance(x, QTensor):
            return linear(x, storage.qtensor, bias, scale, storage.input_multiplier, options)
        flags = {"fast_accum": options.fast_accum, "batch_invariant": options.batch_invariant}
        return gemm(x, storage.qtensor, bias=bias, out_dtype=options.out_dtype, **flags)

    def _check_quantized_input(self, x: QTensor, weight: QuantizedWeight) -> None:
        if x.format != self.activations:
            takes = "floats" if self.activations is None else f"floats or {self.activations}"
            raise ValueError(f"{self._label} takes {takes}, but its input is {x.format}")
        if x.hadamard != weight.qtensor.hadamard:
            raise ValueError(
                f"{self._label} has hadamard={weight.qtensor.hadamard}, but its input was quantized with "
                f"hadamard={x.hadamard}; pass hadamard=layer.hadamard to quantize"
            )
        self._check_same("multiplier", x.multiplier, "input_multiplier", weight._storage.input_multiplier)
        if self.input_scale is not None:
            name = "global_scale" if x.format.global_scale else "scale"
            given = x._given_scale if isinstance(x._given_scale, Tensor) else getattr(x, name)
            self._check_same(name, given, "input_scale", self.input_scale)

    def _check_same(self, keyword: str, given: Tensor | None, attribute: str, own: Tensor | None) -> None:
        """Comparing values waits for the device, so a pair is compared once. A graph compares on the device."""
        if given is own:
            return
        fault = f"the input of {self._label} lacks its {attribute}; quantize it with {keyword}=layer.{attribute}"
        if given is None or own is None or given.numel() != own.numel():
            raise ValueError(fault)
        if not is_compiling():
            # Holding the tensors keeps their ids from being used again.
            pair = [(tensor, 0 if tensor.is_inference() else tensor._version) for tensor in (given, own)]
            known = self._same.get(keyword, ())
            if [(id(tensor), version) for tensor, version in pair] == [(id(tensor), v) for tensor, v in known]:
                return
        if is_compiling() or (own.is_cuda and torch.cuda.is_current_stream_capturing()):
            torch._assert_async((given.flatten() == own).all(), fault)
        elif own.is_meta or torch.equal(given.flatten().float(), own):
            self._same[keyword] = pair
        else:
            raise ValueError(fault)

    def extra_repr(self) -> str:
        q, static = self._blanks["weight"].qtensor, "" if self.input_scale is None else " (static)"
        transforms = ", smoothed" * (q.multiplier is not None) + f", hadamard={q.hadamard}" * (q.hadamard is not None)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"activations={self.activations}{static}, weights={q.format}{transforms}"
        )


class Linear(BaseLinear, torch.nn.Linear):  # type: ignore[misc]
    """`x @ weight.T + bias` in the dtype of `x`, or autocast's. `x` may be quantized already.

    `activations` is the format that `x` is quantized to on each call; None leaves it as it is. The other options
    are those of `Scheme`, and `dtype` is the float type that `weight` stands for: by default the bias's, or bf16.
    It keeps its own copy of the weight, prepared for its device now and after every move.
    """


def layer_options(scheme: Scheme, input_scale: Tensor | float | None) -> dict[str, Any]:
    """The keyword arguments of a `Linear` that follows `scheme`."""
    names = ("activations", "activation_rounding", "weight_rounding", "fast_accum", "batch_invariant")
    return {"input_scale": input_scale} | {name: getattr(scheme, name) for name in names}
