"""A quantized tensor: data and scales, with the format and layout that give them meaning."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from narrowgemm_formats import Format, Layout, TiledLayout, ceil_div

from .._dispatch.registry import find_layout
from .._dispatch.torch_internals import attribute_key, register_pytree_node
from .dtypes import as_bytes, as_stored, check_device
from .parts import check_transforms, checked_global_scale, checked_zero_point

PARTS = ("data", "scale", "zero_point", "global_scale", "multiplier")

_AITER_SCALE_ROWS = 256


@dataclass(frozen=True, eq=False, repr=False)
class QTensor:
    """Make one with `quantize` or `QTensor.from_parts`; the constructor checks nothing.

    A layout arranges `data` and `scale`; the other parts are always plain. `multiplier` and `hadamard` record what the
    values went through before they were quantized. They take no part in a product, but `gemm` refuses to pair such a
    weight with activations that lack them.
    """

    data: torch.Tensor
    scale: torch.Tensor
    format: Format
    layout: str = "plain"
    _shape: tuple[int, ...] | None = None  # None when plain, so that torch.compile can leave M dynamic
    zero_point: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    multiplier: torch.Tensor | None = None
    hadamard: int | None = None
    # Of the call to `quantize` that made it: the static or global scale as it was given, of which this holds a copy;
    # and an empty tensor that ties later results to the input's autograd graph, so that their `backward` raises.
    _given_scale: torch.Tensor | float | None = None
    _history: torch.Tensor | None = None

    @staticmethod
    def from_parts(
        data: torch.Tensor,
        scale: torch.Tensor,
        format: Format | str,
        *,
        layout: str = "plain",
        shape: Sequence[int] | None = None,
        zero_point: torch.Tensor | None = None,
        global_scale: torch.Tensor | None = None,
        multiplier: torch.Tensor | None = None,
        hadamard: int | None = None,
    ) -> "QTensor":
        """Wrap existing tensors without copying. `shape` is logical; give it if `data` is padded or reshaped."""
        format = Format.of(format)
        data = as_stored("data", data, format.element, format)
        scale = as_stored("scale", scale, format.scale, format)
        check_device("scale", scale, "data", data.device)
        if data.ndim == 0:
            raise ValueError("data has no dimensions; use a shape [..., K]")
        logical = (*data.shape[:-1], data.shape[-1] * format.per_byte) if shape is None else tuple(shape)
        arrangement = checked_layout(layout, format, logical)
        data_shape, scale_shape = arrangement.stored_shapes(format, logical)
        described = f"{format.name} in layout {layout!r}"
        if not isinstance(arrangement, TiledLayout) or arrangement.data is not None:
            data = _as_packed("data", data, data_shape, described)
        elif tuple(data.shape) != data_shape:
            raise ValueError(f"data has shape {list(data.shape)}; shape={list(logical)} takes {list(data_shape)}")
        if scale_shape is None:
            scale = scale.view(format.plain_scale_shape(scale.shape, logical))
        else:
            scale = _as_packed("scale", _without_spare_rows(scale, scale_shape), scale_shape, described)
        groups = tuple(scale.shape) if scale_shape is None else format.scale_shape(logical)
        check_transforms(multiplier, hadamard, logical[-1], data.device)
        return QTensor(
            data,
            scale,
            format,
            layout,
            None if layout == "plain" else logical,
            checked_zero_point(zero_point, groups, format, logical, data.device),
            checked_global_scale(global_scale, format, logical, data.device),
            None if multiplier is None else multiplier.detach(),
            hadamard,
        )

    @property
    def shape(self) -> torch.Size:
        if self._shape is not None:
            return torch.Size(self._shape)
        return torch.Size((*self.data.shape[:-1], self.data.shape[-1] * self.format.per_byte))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        """Each of its tensors, under its keyword in `from_parts`."""
        return {name: getattr(self, name) for name in PARTS if getattr(self, name) is not None}

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "QTensor":
        """With `function` of each part in its place, such as `torch.clone`. It must keep shapes and types."""
        changed: dict[str, Any] = {name: function(part) for name, part in self.parts.items()}
        return replace(self, _history=None, **changed)

    def to(self, device: torch.device | str | int) -> "QTensor":
        """The same values in the same layout on another device."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; use a device such as 'cuda', or dequantize for another dtype")
        return self.map(lambda part: part.to(device))

    def plain(self) -> "QTensor":
        """The same bytes in the plain layout."""
        if self.layout == "plain":
            return self
        parts = find_layout(self.layout).unpack(as_bytes(self.data), as_bytes(self.scale), self.format, self.shape)
        return _rearranged(self, *parts, "plain")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        """Having this also keeps torch's fused transformer layers from reading a quantized layer's weight."""
        name = getattr(function, "__name__", function)
        raise TypeError(f"torch's {name} was given a QTensor; use narrowgemm's gemm, or dequantize it first")

    def __repr__(self) -> str:
        return f"QTensor({self.format.name}, shape={list(self.shape)}, layout={self.layout!r}, device='{self.device}')"


def checked_layout(name: str, format: Format, shape: Sequence[int]) -> Layout:
    layout = find_layout(name)
    reason = layout.rejects(format, shape)
    if reason is not None:
        raise ValueError(f"layout is {name!r}, which cannot hold {format.name} of shape {list(shape)}: {reason}")
    return layout


def in_layout(q: QTensor, layout: str) -> QTensor:
    if q.layout == layout:
        return q
    plain, arrangement = q.plain(), checked_layout(layout, q.format, q.shape)
    data, scale = arrangement.pack(as_bytes(plain.data), as_bytes(plain.scale), q.format, q.shape)
    return _rearranged(q, data, scale, layout)


def _rearranged(q: QTensor, data: torch.Tensor, scale: torch.Tensor, layout: str) -> QTensor:
    data, scale = data.contiguous().view(q.data.dtype), scale.contiguous().view(q.scale.dtype)
    return replace(q, data=data, scale=scale, layout=layout, _shape=None if layout == "plain" else tuple(q.shape))


def unwrapped(value: Any) -> Any:
    """The QTensor that a layer's weight holds as `qtensor`. Any other value is returned as it is."""
    return getattr(value, "qtensor", value)


def _as_packed(name: str, part: torch.Tensor, shape: tuple[int, ...], described: str) -> torch.Tensor:
    if part.numel() != math.prod(shape):
        raise ValueError(
            f"{name} has shape {list(part.shape)}; {described} takes {list(shape)} or a reshape of it "
            "(pass shape= if data is not [..., rows, bytes per row])"
        )
    if not part.is_contiguous():
        raise ValueError(f"{name} has strides {list(part.stride())}; {described} takes a contiguous tensor")
    return part.view(shape)


def _without_spare_rows(scale: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """AITER pads a matrix of tiled scales with whole rows of tiles, which follow the real ones."""
    padded = (ceil_div(shape[0], _AITER_SCALE_ROWS) * _AITER_SCALE_ROWS, *shape[1:])
    return scale[: shape[0]] if len(shape) == 2 and tuple(scale.shape) == padded else scale


def _flatten(q: QTensor) -> tuple[list[Any], Any]:
    parts = q.parts
    return list(parts.values()), (q.format.name, q.layout, q._shape, q.hadamard, " ".join(parts))


def _flatten_with_keys(q: QTensor) -> tuple[list[tuple[Any, Any]], Any]:
    return [(attribute_key(name), part) for name, part in q.parts.items()], _flatten(q)[1]


def _unflatten(parts: Any, context: Any) -> QTensor:
    format, layout, shape, hadamard, names = context
    named = dict(zip(names.split(), parts, strict=True))
    return QTensor(format=Format.of(format), layout=layout, _shape=shape, hadamard=hadamard, **named)


register_pytree_node(
    QTensor, _flatten, _unflatten, serialized_type_name="narrowgemm.QTensor", flatten_with_keys_fn=_flatten_with_keys
)
