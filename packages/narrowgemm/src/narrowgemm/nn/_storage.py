"""What lies behind a layer's weight: its QTensor, which is read as floats and written by quantizing."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from .._ops.arguments import gate_options
from .._tensor.dtypes import FLOATS, as_bytes
from .._tensor.qtensor import QTensor, in_layout
from .._tensor.transforms import transformed
from ._stochastic import rounded_stochastically
from ._weight import Recipe, alike, decoded, encoded

_MOST = 0.9  # of a change
_identities = itertools.count(1, 2)


@dataclass(eq=False)
class Storage:
    """What a weight shares with its `.data` and its views."""

    qtensor: QTensor
    recipe: Recipe
    dtype: torch.dtype
    input_multiplier: torch.Tensor | None = None  # the reciprocal of `qtensor.multiplier`
    owner: str | None = None  # how errors name its layer; None for a copy that no layer holds
    floats: torch.Tensor | None = None  # what was last written to such a copy, which then reads back unrounded
    identity: int = field(default_factory=lambda: next(_identities), init=False)

    @staticmethod
    def of(q: QTensor, recipe: Recipe, dtype: torch.dtype) -> "Storage":
        return Storage(q, recipe, dtype, None if q.multiplier is None else q.multiplier.float().reciprocal())

    @property
    def is_traced(self) -> bool:
        return type(self.qtensor.data) is not torch.Tensor

    @property
    def shape(self) -> torch.Size:
        *leading, n, k = self.qtensor.shape
        return torch.Size((*leading, k, n) if self.recipe.transposed else (*leading, n, k))

    @cached_property
    def flattened(self) -> tuple[list[str], Any]:
        """The result of `__tensor_flatten__`, in plain values. Each call of a compiled model asks for it twice."""
        q, recipe = self.qtensor, self.recipe
        names = [f"_part_{name}" for name in q.parts]
        names += [f"_{name}" for name in ("input_multiplier", "floats") if getattr(self, name) is not None]
        use = (
            recipe.activations and recipe.activations.name,
            recipe.rounding,
            gate_options(recipe.gate),
            recipe.transposed,
        )
        return names, ((q.format.name, q.layout, q._shape, q.hadamard, self.dtype, *use), None)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop("flattened", None)
        vars(self)[name] = value

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Storage":
        """A copy that no layer holds."""
        multiplier, floats = (None if x is None else function(x) for x in (self.input_multiplier, self.floats))
        return Storage(self.qtensor.map(function), self.recipe, self.dtype, multiplier, floats=floats)

    def read(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or self.dtype
        if self.floats is not None:
            return self.floats.to(dtype, copy=True)
        return self.recipe.oriented(decoded(self.qtensor, dtype)).contiguous()

    def write(self, values: torch.Tensor) -> None:
        if self.qtensor.data.is_meta:
            return
        if self.is_traced:
            raise RuntimeError("a quantized layer's weight cannot be written under torch.compile or torch.export")
        if values.shape != self.shape:
            raise ValueError(f"{self}, cannot take values of shape {list(values.shape)}")
        if torch.equal(values, self.read()):  # quantizing again could move a checkpoint's scales
            return
        self.fill(self.quantized(values) if self.owner is None else self.changed_to(values))
        if self.owner is None:
            self.floats = values

    def changed_to(self, values: torch.Tensor) -> QTensor:
        """`quantized`, but it keeps a change to the present values that rounding to nearest would take away."""
        nearest = self.quantized(values)
        if values.shape != self.shape or values.is_meta or self.qtensor.data.is_meta:
            return nearest
        # The change is taken apart from the present values, which their float type has rounded.
        wanted = self.recipe.oriented(values.detach().float() - self.read().to(values.device))
        before = decoded(self.qtensor, torch.float32).to(values.device)
        made = decoded(nearest, torch.float32) - before
        if (made * wanted).sum() >= _MOST * wanted.square().sum():
            return nearest
        return rounded_stochastically(nearest, transformed(before + wanted, nearest.multiplier, nearest.hadamard))

    def quantized(self, values: torch.Tensor) -> QTensor:
        """`values` in this weight's format, under its transforms."""
        q = self.qtensor
        # A matrix may have more or fewer rows, as a head has that is tied to a resized embedding.
        fits = values.shape == self.shape or (len(q.shape) == 2 and values.shape[1:] == q.shape[1:])
        if values.dtype not in (*FLOATS, torch.float64) or not fits:
            raise ValueError(f"{self}, cannot take {values.dtype} values of shape {list(values.shape)}")
        if self.owner and not values.is_meta and not values.isfinite().all():
            raise ValueError(f"{self}, cannot take a NaN or an infinity, and is unchanged")
        multiplier = None if q.multiplier is None else q.multiplier.to(values.device)
        values = values if values.dtype in FLOATS else values.float()
        return encoded(self.recipe.oriented(values), q.format, self.recipe.rounding, multiplier, q.hadamard)

    def fill(self, q: QTensor) -> None:
        """In place where the layout allows, so that a captured CUDA graph sees the new values."""
        held, q = self.qtensor, q.to(self.qtensor.device)
        try:
            q = in_layout(q, held.layout)
        except ValueError:  # not every layout can hold every value
            q = q.plain()
        q = self.recipe.prepared(q, self.dtype)
        new = Storage.of(q, self.recipe, self.dtype)
        if _arrangement(q) != _arrangement(held):
            self.qtensor, self.input_multiplier = q.map(compact_copy), new.input_multiplier
        else:
            for part, source in zip(held.parts.values(), q.parts.values(), strict=True):
                as_bytes(part).copy_(as_bytes(source))
            if self.input_multiplier is not None and new.input_multiplier is not None:
                self.input_multiplier.copy_(new.input_multiplier)
        self.floats = None

    def can_take_codes_of(self, other: "Storage") -> bool:
        same_way = self.recipe.transposed == other.recipe.transposed
        return other.floats is None and same_way and alike(self.qtensor, other.qtensor)

    def __str__(self) -> str:
        return f"the weight of {self.owner or 'a layer'}, which is {self.qtensor.format} {list(self.shape)}"


def _arrangement(q: QTensor) -> object:
    return q.layout, q.hadamard, {name: (part.shape, part.dtype) for name, part in q.parts.items()}


def compact_copy(part: torch.Tensor) -> torch.Tensor:
    return part.clone(memory_format=torch.contiguous_format)
