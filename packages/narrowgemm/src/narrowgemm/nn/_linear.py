"""The quantized twin of `torch.nn.Linear`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch

from narrowgemm_formats import Format

from .._dispatch.settings import current_settings
from .._ops.gemm import gemm
from .._ops.prepare import prepare
from .._ops.quantize import quantize
from .._tensor.dtypes import FLOATS, as_bytes, check_device, check_tensor
from .._tensor.qtensor import QTensor
from ._layouts import activation_layout
from ._scheme import SCHEME_KEY, Scheme, read_scheme, stored_scheme

Mover = Callable[[torch.Tensor], torch.Tensor]


def _moved(part: torch.Tensor, move: Mover) -> torch.Tensor:
    """`move` may also cast, as in `model.half()`. It sees bytes, and only its choice of memory is kept."""
    held = part.view(torch.uint8)
    moved = move(held)
    return (moved if moved.dtype == torch.uint8 else held.to(moved.device)).view(part.dtype)


def _one_number(input_scale: torch.Tensor | float | None) -> Any:
    if not isinstance(input_scale, torch.Tensor):
        return input_scale
    if input_scale.numel() != 1:
        raise ValueError(f"input_scale has shape {list(input_scale.shape)}; use one number")
    return float(input_scale.detach())


class Linear(torch.nn.Module):
    """`x @ weight.T + bias` in the dtype of `x`, for inference.

    `activations` is the format that `x` is quantized to on each call; None leaves it as it is. The other options
    are those of `Scheme`. It keeps its own copy of the weight, prepared for its device now and after every move.
    """

    weight_data: torch.Tensor
    weight_scale: torch.Tensor
    input_scale: torch.Tensor | None
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        weight: QTensor,
        bias: torch.Tensor | None = None,
        *,
        activations: Format | str | None = None,
        input_scale: torch.Tensor | float | None = None,
        activation_rounding: str | None = None,
        fast_accum: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(weight, QTensor):
            raise TypeError(f"weight is a {type(weight).__name__}; use a QTensor, or quantize_model for a whole model")
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}; use [N, K]")
        self.out_features, self.in_features = weight.shape
        if bias is not None:
            check_tensor("bias", bias, FLOATS)
            check_device("bias", bias, "weight", weight.device)
            if bias.shape != (self.out_features,):
                raise ValueError(f"bias has shape {list(bias.shape)}; use [{self.out_features}]")
        static = _one_number(input_scale)
        self._scheme = Scheme(
            activations,
            weight.format,
            input_scale=static,
            activation_rounding=activation_rounding,
            fast_accum=fast_accum,
            batch_invariant=batch_invariant,
        )
        self._format, self._layout = weight.format, weight.layout
        self.activations = None if activations is None else Format.of(activations)
        if self.activations is not None:
            self.activations.data_shape(weight.shape)
        self._dtype = torch.bfloat16 if bias is None else bias.dtype
        self.register_parameter("bias", None if bias is None else torch.nn.Parameter(bias.detach().clone(), False))
        scale = None if static is None else torch.full((1,), static, dtype=torch.float32, device=weight.device)
        self.register_buffer("input_scale", scale)
        self.register_buffer("weight_data", weight.data.clone(memory_format=torch.contiguous_format))
        self.register_buffer("weight_scale", weight.scale.clone(memory_format=torch.contiguous_format))
        self._prepared_for: object = None
        self._activation_layout = "plain"
        self._prepare()

    @property
    def weight(self) -> QTensor:
        """In the layout that the kernel reads; `weight.plain()` undoes that."""
        shape = None if self._layout == "plain" else (self.out_features, self.in_features)
        return QTensor(self.weight_data, self.weight_scale, self._format, self._layout, shape)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._multiply(x, self.input_scale, self.bias, x.dtype)

    def _multiply(
        self, x: torch.Tensor, scale: torch.Tensor | None, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        scheme, layout = self._scheme, self._activation_layout
        if layout != "plain" and x.ndim != 2:
            rows = self._multiply(x.reshape(-1, x.shape[-1]), scale, bias, dtype)
            return rows.view(*x.shape[:-1], self.out_features)
        a: QTensor | torch.Tensor = x
        if self.activations is not None:
            rounding = scheme.activation_rounding if scale is None else None
            a = quantize(x, self.activations, scale=scale, rounding=rounding, layout=layout)
        fast, invariant = scheme.fast_accum, scheme.batch_invariant
        return gemm(a, self.weight, bias=bias, out_dtype=dtype, fast_accum=fast, batch_invariant=invariant)

    def extra_repr(self) -> str:
        static = "" if self.input_scale is None else " (static)"
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"activations={self.activations}{static}, weights={self._format}"
        )

    def _in_layout_for_here(self, weight: QTensor) -> QTensor:
        if weight.data.is_meta:
            return weight.plain()
        return prepare(weight.plain(), activations=self.activations or self._dtype)

    def _hold(self, weight: QTensor) -> None:
        self.weight_data, self.weight_scale = weight.data.contiguous(), weight.scale.contiguous()
        self._layout = weight.layout

    def _prepare(self) -> None:
        settings, device = current_settings(), self.weight_data.device
        wanted = (settings.target_for(device), settings.backend, self.activations or self._dtype, device.type)
        if wanted != self._prepared_for:
            self._hold(self._in_layout_for_here(self.weight))
            self._activation_layout = activation_layout(self.weight, self.activations, self._dtype)
            self._prepared_for = wanted

    def _apply(self, fn: Mover, recurse: bool = True) -> Self:
        parts = {name: part for name, part in self._buffers.items() if part is not None}
        moved = {name: _moved(part, fn) for name, part in parts.items()}
        self._buffers.update(dict.fromkeys(parts))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._buffers.update(parts)
        dtype = fn(self.weight_data.new_empty(0, dtype=self._dtype)).dtype
        self._dtype = dtype if dtype in FLOATS else torch.float32
        self._buffers.update(moved)
        self._prepare()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        plain = self.weight.plain()
        destination[f"{prefix}weight_data"], destination[f"{prefix}weight_scale"] = plain.data, plain.scale
        destination[prefix + SCHEME_KEY] = stored_scheme(self._scheme)

    def _stored_weight(self, given: dict[str, Any]) -> QTensor | None:
        """Takes the weight and its scheme out of `given`: a state dict's entries, or those of `load`."""
        weight: object = given.pop("weight", None)
        if weight is not None and not isinstance(weight, QTensor):
            raise ValueError("weight is unquantized; load such a state dict before calling quantize_model")
        stored = read_scheme(given.pop(SCHEME_KEY)) if SCHEME_KEY in given else None
        if stored is not None and (stored.activations, stored.weights) != (self.activations, self._format):
            raise ValueError(
                f"it was saved as {stored.activations} x {stored.weights}, but is {self.activations} x {self._format}"
            )
        if weight is None and {"weight_data", "weight_scale"} <= given.keys():
            weight = QTensor.from_parts(given.pop("weight_data"), given.pop("weight_scale"), self._format)
        elif "weight_data" in given or "weight_scale" in given:
            raise ValueError("weight_data and weight_scale must be loaded together")
        if weight is not None and (weight.format, weight.shape) != (self._format, self.weight.shape):
            raise ValueError(f"the weight is {weight!r}, but the layer holds {self.weight!r}")
        return weight

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        try:
            weight = self._stored_weight(given)
            if "input_scale" in given and self.input_scale is not None:
                self._scheme = replace(self._scheme, input_scale=_one_number(given["input_scale"]))
                given["input_scale"] = given["input_scale"].float().reshape(1)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"layer {prefix.removesuffix('.')!r}: {error}")
            return
        rest, missing = {prefix + name: value for name, value in given.items()}, list[str]()
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs)
        missing_keys += [key for key in missing if weight is None or not key.startswith(f"{prefix}weight_")]
        if weight is None:
            return
        if local_metadata.get("assign_to_params_buffers"):
            self._hold(weight)
            self._prepared_for = None
            self._prepare()
        else:
            self._copy_from(self._in_layout_for_here(weight.to(self.weight_data.device)))

    def _copy_from(self, weight: QTensor) -> None:
        """In place where the layout allows, so that a captured CUDA graph sees the new values."""
        if weight.layout == self._layout:
            as_bytes(self.weight_data).copy_(as_bytes(weight.data))
            as_bytes(self.weight_scale).copy_(as_bytes(weight.scale))
        else:
            self._hold(replace(weight, data=weight.data.clone(), scale=weight.scale.clone()))


def layer_options(scheme: Scheme, input_scale: torch.Tensor | float | None) -> dict[str, Any]:
    """The keyword arguments of a `Linear` that follows `scheme`."""
    return {
        "activations": scheme.activations,
        "input_scale": input_scale,
        "activation_rounding": scheme.activation_rounding,
        "fast_accum": scheme.fast_accum,
        "batch_invariant": scheme.batch_invariant,
    }
