"""The weights of a mixture-of-experts layer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from narrowgemm_formats import Format
from narrowgemm_reference import Gate

from .._dispatch.torch_internals import attribute_key, register_pytree_node
from .qtensor import QTensor

_CHILDREN = ("gate_up", "down", "gate_up_bias", "down_bias", "input_scales")


@dataclass(frozen=True, eq=False, repr=False)
class Experts:
    """Make one with `prepare_experts`; the constructor checks nothing.

    `gate_up` is [E, 2I, H] and `down` is [E, H, I]. `input_scales` has each GEMM's static scale, or nvfp4's global one.
    """

    gate_up: QTensor
    down: QTensor
    activations: Format | torch.dtype
    gate: Gate
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    input_scales: tuple[torch.Tensor, torch.Tensor] | None = None

    @property
    def intermediate(self) -> Format | torch.dtype:
        """The format, or float type, of the values between the two GEMMs."""
        return self.activations

    @property
    def device(self) -> torch.device:
        return self.gate_up.device

    @property
    def nbytes(self) -> int:
        parts = (self.gate_up, self.down, self.gate_up_bias, self.down_bias, *(self.input_scales or ()))
        return sum(part.nbytes for part in parts if part is not None)

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Experts":
        """With `function` of each tensor in its place. It must keep shapes and types."""
        return replace(
            self,
            gate_up=self.gate_up.map(function),
            down=self.down.map(function),
            gate_up_bias=None if self.gate_up_bias is None else function(self.gate_up_bias),
            down_bias=None if self.down_bias is None else function(self.down_bias),
            input_scales=self.input_scales and (function(self.input_scales[0]), function(self.input_scales[1])),
        )

    def to(self, device: torch.device | str | int) -> "Experts":
        """The same values in the same layouts on another device."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; use a device such as 'cuda'")
        return self.map(lambda tensor: tensor.to(device))

    def plain(self) -> "Experts":
        """With both weights in the plain layout."""
        return replace(self, gate_up=self.gate_up.plain(), down=self.down.plain())

    def __repr__(self) -> str:
        count, hidden, inner = self.down.shape
        return (
            f"Experts({count} of H={hidden} and I={inner}, {self.activations} x {self.gate_up.format}, {self.gate}, "
            f"device='{self.device}')"
        )


def _flatten_with_keys(experts: Experts) -> tuple[list[tuple[Any, Any]], Any]:
    names = [name for name in _CHILDREN if getattr(experts, name) is not None]
    context = [names, str(experts.activations), dict(vars(experts.gate))]
    return [(attribute_key(name), getattr(experts, name)) for name in names], context


def _flatten(experts: Experts) -> tuple[list[Any], Any]:
    children, context = _flatten_with_keys(experts)
    return [child for _, child in children], context


def _unflatten(children: Any, context: Any) -> Experts:
    names, activations, gate = context
    kind = getattr(torch, activations[len("torch.") :]) if activations.startswith("torch.") else Format.of(activations)
    return Experts(activations=kind, gate=Gate(**gate), **dict(zip(names, children, strict=True)))


register_pytree_node(
    Experts, _flatten, _unflatten, serialized_type_name="narrowgemm.Experts", flatten_with_keys_fn=_flatten_with_keys
)
