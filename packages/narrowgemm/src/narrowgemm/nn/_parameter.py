"""A layer's `weight`: a tensor subclass that stores a QTensor and stands for the float matrix.

Other libraries take `layer.weight` for a float parameter. So an operation that reads it gets the dequantized values,
and one that writes it, or a view of it, quantizes it again. Only copies and moves stay quantized.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

from narrowgemm_formats import Format

from .._ops.arguments import gate_from
from .._tensor.dtypes import FLOATS
from .._tensor.qtensor import QTensor
from ._storage import Storage
from ._weight import Recipe

aten = torch.ops.aten


class _BytesPerElement(float):
    """Such as 0.53125. Libraries report memory as `numel() * element_size()`, which should stay an integer."""

    def __mul__(self, count: float) -> float:
        product = float(self) * count
        return round(product) if isinstance(count, int) else product

    __rmul__ = __mul__


def _held(name: str) -> Any:
    return property(attrgetter(f"_storage.{name}"))


def _of_qtensor(name: str) -> Any:
    return _held(f"qtensor.{name}")


class WeightView(torch.Tensor):
    """A strided view of the float matrix that a `Storage` stands for, such as `weight.T` or `weight[0]`."""

    _storage: Storage

    # Tracing reaches the inner tensors by these names.
    _part_data, _part_scale = _of_qtensor("data"), _of_qtensor("scale")
    _part_zero_point, _part_global_scale = _of_qtensor("zero_point"), _of_qtensor("global_scale")
    _part_multiplier = _of_qtensor("multiplier")
    _input_multiplier, _floats = _held("input_multiplier"), _held("floats")

    @classmethod
    def _wrap(cls, storage: Storage, shape: Sequence[int], **geometry: Any) -> Self:
        geometry.setdefault("dtype", storage.dtype)
        wrapper: Self = torch.Tensor._make_wrapper_subclass(cls, shape, device=storage.qtensor.device, **geometry)
        wrapper._storage = storage
        return wrapper

    def _within(self, matrix: torch.Tensor) -> torch.Tensor:
        """This view of the whole float `matrix`."""
        if matrix.dtype != self.dtype:
            matrix = matrix.view(-1).view(self.dtype)
        return matrix.as_strided(self.shape, self.stride(), self.storage_offset())

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Its values, in an ordinary tensor."""
        return self._within(self._storage.read()).to(dtype or self.dtype)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False  # a write could not reach the weight
        return array

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.dequantize().__dlpack__(**options)

    def data_ptr(self) -> int:
        """No address, since the floats are nowhere: a number of its own, as accelerate finds tied weights by it."""
        return 0 if self.is_meta else self._storage.identity

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self._storage.qtensor!r}, shape={list(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.dequantize()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names, (context, _) = self._storage.flattened
        return names, (context, (self.dtype, self.storage_offset()))

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Any], context: Any, size: Any, stride: Any) -> "WeightView":
        (format, layout, shape, hadamard, dtype, activations, rounding, gate, transposed), view = context
        recipe = Recipe(activations and Format.of(activations), rounding, gate_from(gate), transposed)
        parts = {name.removeprefix("_part_"): part for name, part in inner.items() if name.startswith("_part_")}
        q = QTensor(format=Format.of(format), layout=layout, _shape=shape, hadamard=hadamard, **parts)
        storage = Storage(q, recipe, dtype, inner.get("_input_multiplier"), floats=inner.get("_floats"))
        if view is None:
            return QuantizedWeight._wrap(storage, size, strides=stride)
        return WeightView._wrap(storage, size, strides=stride, dtype=view[0], storage_offset=view[1])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having one makes torch's fused transformer layers call a quantized layer, not just read its weight."""
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _QUANTIZED_OPS and type(args[0]) is QuantizedWeight and args[0]._storage.floats is None:
            result = _QUANTIZED_OPS[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func is aten.record_stream.default:
            args[0]._storage.map(lambda part: part.record_stream(args[1]) or part)
            return None
        if func.namespace == "c10d":  # these write their arguments later, and their schemas do not say which
            raise RuntimeError(f"{func} cannot take a quantized layer's weight; send the layer's state dict instead")
        if torch.Tag.inplace_view in func.tags and func is not aten.detach_.default:
            raise RuntimeError(f"{func} would change the shape or the memory of {args[0]._storage}")
        if func.is_view or func in (aten.pin_memory.default, aten.type_as.default):
            # Under inference mode, composites such as `to` and `reshape` arrive whole.
            result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
            if func.is_view and isinstance(args[0], WeightView):
                return _view(func, *args, **kwargs)
        return _on_floats(func, args, kwargs)


def _view(func: Any, source: WeightView, *args: Any, **kwargs: Any) -> Any:
    storage = source._storage
    shadow = source._within(torch.empty(storage.shape, dtype=storage.dtype, device="meta"))

    def wrap(view: torch.Tensor) -> WeightView:
        whole = (view.shape, view.dtype) == (storage.shape, storage.dtype) and view.is_contiguous()
        kind = QuantizedWeight if whole else WeightView
        geometry = {"strides": view.stride(), "storage_offset": view.storage_offset(), "dtype": view.dtype}
        with torch.inference_mode(source.is_inference()):  # a view shares its base's version counter
            return kind._wrap(storage, view.shape, **geometry)

    return pytree.tree_map_only(torch.Tensor, wrap, func(shadow, *args, **kwargs))


def _on_floats(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run `func` on dequantized weights, and quantize again those that it writes."""
    matrices: dict[Storage, torch.Tensor] = {}
    wrappers: dict[int, WeightView] = {}

    def floats(view: WeightView) -> torch.Tensor:
        if view._storage not in matrices:
            matrices[view._storage] = view._storage.read()
        values = view._within(matrices[view._storage])
        wrappers[id(values)] = view
        return values

    float_args, float_kwargs = pytree.tree_map_only(WeightView, floats, (args, kwargs))
    result = func(*float_args, **float_kwargs)
    schema = func._schema.arguments
    given = dict(zip([argument.name for argument in schema], args, strict=False)) | dict(kwargs)
    written = [given.get(argument.name) for argument in schema if argument.is_write]
    storages = {view._storage: None for view in pytree.tree_leaves(written) if isinstance(view, WeightView)}
    for storage in storages:
        storage.write(matrices[storage])
    return pytree.tree_map_only(torch.Tensor, lambda x: wrappers.get(id(x), x), result) if storages else result


class QuantizedWeight(WeightView):
    """The whole matrix, or stack of matrices. Beside a tensor's attributes it has those of its `qtensor`."""

    qtensor: QTensor = _held("qtensor")
    format, scale = _of_qtensor("format"), _of_qtensor("scale")
    zero_point, global_scale = _of_qtensor("zero_point"), _of_qtensor("global_scale")
    is_transposed = _held("recipe.transposed")
    multiplier, hadamard = _of_qtensor("multiplier"), _of_qtensor("hadamard")

    def __new__(cls, data: torch.Tensor, requires_grad: bool = False, **_: Any) -> Any:
        """accelerate makes a parameter by calling the class of the one that it replaces."""
        if type(data) is QuantizedWeight:
            data._storage.owner = data._storage.owner or "a layer"
        return torch.nn.Parameter(data, requires_grad)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @staticmethod
    def around(storage: Storage) -> "QuantizedWeight":
        return QuantizedWeight._wrap(storage, storage.shape)

    @property
    def layout(self) -> Any:  # type: ignore[override]
        return _Layout(self._storage.qtensor.layout)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.qtensor.nbytes

    def element_size(self) -> Any:
        return _BytesPerElement(self.nbytes / max(self.numel(), 1))

    def plain(self) -> QTensor:
        return self.qtensor.plain()

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._storage.read(dtype)

    def _within(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix

    @property
    def data(self) -> torch.Tensor:
        return QuantizedWeight.around(self._storage)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values.shape != self.shape:
            raise ValueError(f"{self._storage}, cannot take values of shape {list(values.shape)}")
        self.hold(self.storage_for(values))

    def storage_for(self, values: torch.Tensor) -> Storage:
        """`values`, on their device and standing for their dtype, as this weight would store them."""
        held = self._storage
        dtype = values.dtype if values.dtype in FLOATS else torch.float32
        if isinstance(values, QuantizedWeight) and held.can_take_codes_of(values._storage):
            given = values._storage
            return given if given.recipe == held.recipe else replace(given, recipe=held.recipe)
        values = values.dequantize() if isinstance(values, WeightView) else values
        comparable = not (self.is_meta or values.is_meta) and values.dtype in FLOATS
        # A cast through `.data` brings back the present values, rounded to either type.
        if comparable and any(
            torch.equal(held.read(wide).to(values.device, values.dtype), values) for wide in {held.dtype, dtype}
        ):
            q = held.qtensor.to(values.device)
        else:
            q = held.changed_to(values)
        return Storage.of(held.recipe.prepared(q, dtype), held.recipe, dtype)

    def hold(self, storage: Storage) -> None:
        """Take another storage, and with it a dtype and a device, while remaining the same object."""
        storage.owner = self._storage.owner
        with torch.inference_mode(self.is_inference()):
            torch._C.TensorBase.data.__set__(self, QuantizedWeight.around(storage))  # type: ignore[attr-defined]
        self._storage = storage

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return self._storage.flattened

    def share_memory_(self) -> Self:
        self._storage.map(torch.Tensor.share_memory_)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _rebuild(*copy.deepcopy(self.__reduce_ex__(None)[1], memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rebuild, (self._storage, isinstance(self, torch.nn.Parameter), self.requires_grad)


class _Layout(str):
    """The QTensor's layout by name. It also passes for `torch.strided`, which is what torch means by `layout`."""

    __slots__ = ()

    def __hash__(self) -> int:
        return hash(torch.strided)

    def __eq__(self, other: object) -> bool:
        return other is torch.strided or str(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other


def _rebuild(storage: Storage, is_parameter: bool, requires_grad: bool) -> torch.Tensor:
    weight = QuantizedWeight.around(replace(storage))  # with an identity of its own
    return torch.nn.Parameter(weight, requires_grad) if is_parameter else weight


def _alias(weight: QuantizedWeight) -> QuantizedWeight:
    with torch.inference_mode(weight.is_inference()):
        return QuantizedWeight.around(weight._storage)


def _to_copy(weight: QuantizedWeight, **to: Any) -> Any:
    if to.get("dtype") not in (None, weight.dtype) or to.get("layout") not in (None, torch.strided):
        return NotImplemented
    moving = {name: to[name] for name in ("device", "non_blocking", "pin_memory") if name in to}
    storage = weight._storage.map(lambda part: aten._to_copy(part, **moving))
    if storage.qtensor.device != weight.device and not storage.is_traced:
        storage.qtensor = storage.recipe.prepared(storage.qtensor, storage.dtype)
    return QuantizedWeight.around(storage)


def _copy(weight: QuantizedWeight, source: torch.Tensor, non_blocking: bool = False) -> Any:
    held = weight._storage
    if not isinstance(source, QuantizedWeight) or held.is_traced or not held.can_take_codes_of(source._storage):
        return NotImplemented
    held.fill(source.qtensor)
    return weight


_QUANTIZED_OPS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy,
    aten.clone.default: lambda weight, **_: QuantizedWeight.around(weight._storage.map(torch.clone)),
    aten._pin_memory.default: lambda weight, *_: QuantizedWeight.around(weight._storage.map(torch.Tensor.pin_memory)),
    aten.is_pinned.default: lambda weight, *_: weight.qtensor.data.is_pinned(),
}
