"""What the quantized layers share: how their weights are moved, replaced, saved, loaded and offloaded."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch

from narrowgemm_formats import Format

from .._dispatch.settings import current_settings
from .._tensor.dtypes import FLOATS, check_device, check_tensor, either
from .._tensor.qtensor import QTensor, unwrapped
from ._func import is_wrapped
from ._offload import OffloadedWeights, offloading_hook
from ._parameter import QuantizedWeight
from ._scheme import Scheme, check_input_scale
from ._storage import Storage, compact_copy
from ._stored import CALL_OPTIONS, SCHEME_KEY, read_scheme, stored_scheme, stored_weight, take_weight
from ._weight import Recipe

Mover = Callable[[torch.Tensor], torch.Tensor]


def _moved(part: torch.Tensor, move: Mover) -> torch.Tensor:
    """`move` may also cast, as in `model.half()`. It sees bytes, and only its choice of memory is kept."""
    held = part.view(torch.uint8)
    moved = move(held)
    return (moved if moved.dtype == torch.uint8 else held.to(moved.device)).view(part.dtype)


def checked_weight(name: str, value: object, axes: str) -> QTensor:
    q = unwrapped(value)
    if not isinstance(q, QTensor):
        raise TypeError(f"{name} is a {type(value).__name__}; use a QTensor, or quantize_model for a whole model")
    if len(q.shape) != len(axes.split(",")):
        raise ValueError(f"{name} has shape {list(q.shape)}; use [{axes}]")
    return q


def float_type(dtype: torch.dtype | None, bias: object) -> torch.dtype:
    """The type that a layer's weights stand for."""
    dtype = dtype or (bias.dtype if isinstance(bias, torch.Tensor) and bias.dtype in FLOATS else torch.bfloat16)
    if dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype!r}; use {either(FLOATS)}")
    return dtype


def autocast_type(device: torch.device) -> torch.dtype | None:
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


class QuantizedModule(torch.nn.Module):
    """The parameters in `weight_names` are `QuantizedWeight`s, and the buffer `scale_name` holds static scales."""

    weight_names: ClassVar[tuple[str, ...]]
    scale_name: ClassVar[str]

    def __init__(self, scheme: Scheme) -> None:
        torch.nn.Module.__init__(self)
        self.scheme = scheme
        self.activations = None if scheme.activations is None else Format.of(scheme.activations)
        self._label = f"a quantized {type(self).__name__}"
        self._blanks: dict[str, Storage] = {}  # each weight on the meta device, for when another tensor stands in
        self._prepared_for: dict[str, object] = {}

    def _add_weight(self, name: str, q: QTensor, recipe: Recipe, dtype: torch.dtype) -> None:
        if self.activations is not None:
            self.activations.data_shape(q.shape)
        self._hold(name, self._prepared(name, Storage.of(q.map(compact_copy), recipe, dtype)))

    def _add_bias(self, name: str, bias: torch.Tensor | None, q: QTensor) -> None:
        if bias is not None:
            check_tensor(name, bias, FLOATS)
            check_device(name, bias, "the weight", q.device)
            if bias.shape != q.shape[:-1]:
                raise ValueError(f"{name} has shape {list(bias.shape)}; use {list(q.shape[:-1])}")
            bias = torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        self._parameters[name] = bias

    def name_as(self, name: str) -> None:
        """Errors will call it by this name."""
        self._label = f"layer {name!r}"
        for weight in self._weights().values():
            weight._storage.owner = self._label

    def _weights(self) -> dict[str, QuantizedWeight]:
        held: dict[str, Any] = {name: self._parameters.get(name) for name in self.weight_names}
        return {name: weight for name, weight in held.items() if type(weight) is QuantizedWeight}

    def _hold(self, name: str, storage: Storage) -> None:
        storage.owner = self._label
        self._parameters[name] = torch.nn.Parameter(QuantizedWeight.around(storage), requires_grad=False)
        self._record(name, storage)

    def _record(self, name: str, storage: Storage) -> None:
        self._blanks[name] = storage.map(lambda part: part.to("meta"))
        self._weight_changed()

    def _weight_changed(self) -> None:
        """Update what a layer derives from its weights' shapes and transforms."""

    def _prepared(self, name: str, storage: Storage) -> Storage:
        """In the layout of the current target, which for a CPU is plain."""
        settings, q = current_settings(), storage.qtensor
        wanted = (settings.target_for(q.device), settings.backend, self.activations or storage.dtype, q.device.type)
        if (wanted, q.layout) != self._prepared_for.get(name):
            q = storage.recipe.prepared(q.plain(), storage.dtype).map(lambda part: part.detach().contiguous())
            self._prepared_for[name] = (wanted, q.layout)
        return replace(storage, qtensor=q)

    def _weight(self, name: str) -> QuantizedWeight:
        """The weight for one call. `functional_call` or a parametrization may have put something else in its place."""
        given = getattr(self, name)
        if type(given) is QuantizedWeight:
            return given
        if is_wrapped(given):
            raise NotImplementedError(
                f"{self._label} is quantized, so torch.func cannot map over its {name} or differentiate by it; "
                "leave it out of the transform's arguments"
            )
        blank = self._blanks[name]
        if tuple(given.shape) == (0,):  # `functional_call` sets a state dict's other entries as attributes
            q = self._take_weights({**vars(self), name: given}).get(name)
            if q is None:
                raise ValueError(f"{self._label} was given an empty {name} without the rest of its state dict")
        elif blank.qtensor.multiplier is not None:
            raise ValueError(f"{self._label} is smoothed, so floats cannot stand in for its {name}; copy_ them into it")
        else:
            q = blank.quantized(given)
        weight = QuantizedWeight.around(Storage.of(blank.recipe.prepared(q, blank.dtype), blank.recipe, blank.dtype))
        weight.requires_grad_(given.requires_grad)
        return weight

    def register_parameter(self, name: str, param: Any) -> None:
        """Floats that are assigned to a weight, as `tie_weights` does, are quantized."""
        held = self._weights().get(name)
        if held is None or param is None:
            super().register_parameter(name, param)
        elif type(param) is QuantizedWeight and held.storage_for(param) is param._storage:
            param._storage.owner = param._storage.owner or self._label
            self._parameters[name] = param  # type: ignore[assignment]
        else:
            self._hold(name, held.storage_for(param))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_hf_hook" and (hook := offloading_hook(value)):
            for weight_name, weight in self._weights().items():
                self._record(weight_name, weight._storage)  # a cast through `.data` may have changed its dtype
            hook.weights_map = OffloadedWeights(hook.weights_map, self._blanks)
        super().__setattr__(name, value)

    def _apply(self, fn: Mover, recurse: bool = True) -> Self:
        """Casts reach the biases and the type that the weights stand for, but nothing quantized, and no scale."""
        weights, scale = self._weights(), self._buffers[self.scale_name]
        storages = {}
        for name, weight in weights.items():
            held = weight._storage
            storage = held.map(lambda part: _moved(part, fn))
            dtype = fn(held.qtensor.data.new_empty(0, dtype=held.dtype)).dtype
            storage.dtype = dtype if dtype in FLOATS else torch.float32 if dtype == torch.float64 else held.dtype
            storages[name] = self._prepared(name, storage)
        self._parameters.update(dict.fromkeys(weights))
        self._buffers[self.scale_name] = None
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters.update(weights)  # type: ignore[arg-type]
            self._buffers[self.scale_name] = scale
        self._buffers[self.scale_name] = None if scale is None else _moved(scale, fn)
        for name, storage in storages.items():
            if storage.qtensor.data.is_meta == weights[name].is_meta:
                weights[name].hold(storage)  # the same object, so that ties and references to it last
                self._blanks[name].dtype = storage.dtype
            else:
                self._hold(name, storage)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        hook = offloading_hook(getattr(self, "_hf_hook", None))
        for name in filter(self._parameters.__contains__, self.weight_names):
            weight = self._weight(name)
            # To save an offloaded model, transformers fetches the entries that are parameters, which these are not.
            q = hook.weights_map[name].qtensor if hook and weight.is_meta else weight.qtensor
            destination.update({prefix + key: value for key, value in stored_weight(name, q).items()})
        destination[prefix + SCHEME_KEY] = stored_scheme(self.scheme)

    def _take_weights(self, given: dict[str, Any]) -> dict[str, QTensor]:
        """Takes the weights and their scheme out of `given`: a state dict's entries, or those of `load`."""
        own = self.scheme
        stored = read_scheme(given.pop(SCHEME_KEY)) if SCHEME_KEY in given else own
        if (stored.activations, stored.weights) != (own.activations, own.weights):
            raise ValueError(
                f"it was saved as {stored.activations} x {stored.weights}, but is {own.activations} x {own.weights}"
            )
        for option in CALL_OPTIONS:
            saved, held = getattr(stored, option), getattr(own, option)
            if option == "activation_rounding" and self.activations is not None:
                saved, held = self.activations.scale_rule(saved), self.activations.scale_rule(held)
            if saved != held:
                raise ValueError(f"it was saved with {option}={saved!r}, but has {option}={held!r}")
        weights = {name: q for name in self.weight_names if (q := take_weight(given, name, own)) is not None}
        for name, q in weights.items():
            blank = self._blanks[name].qtensor
            if (q.format, q.shape) != (blank.format, blank.shape):
                raise ValueError(f"the {name} is {q!r}, but the layer holds {blank.format} {list(blank.shape)}")
        return weights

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
            weights, scale = self._take_weights(given), self._buffers[self.scale_name]
            if self.scale_name in given and scale is not None:
                given[self.scale_name] = self._checked_scales(given[self.scale_name], len(scale))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"layer {prefix.removesuffix('.')!r}: {error}")
            return
        rest, missing = {prefix + name: value for name, value in given.items()}, list[str]()
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs)
        missing_keys += [key for key in missing if key.removeprefix(prefix) not in self.weight_names]
        missing_keys += [f"{prefix}{name}_data" for name in self.weight_names if name not in weights]
        for name, q in weights.items():
            weight = self._weight(name)
            held = weight._storage
            if local_metadata.get("assign_to_params_buffers"):
                self._prepared_for.pop(name, None)
                self._hold(name, self._prepared(name, Storage.of(q, held.recipe, held.dtype)))
            elif name not in self._weights():
                error_msgs.append(f"layer {prefix.removesuffix('.')!r}: another tensor stands in for its {name}")
            elif weight.is_meta and not q.data.is_meta:
                error_msgs.append(f"layer {prefix.removesuffix('.')!r}: it is on the meta device; pass assign=True")
            else:
                held.fill(q)
                self._record(name, held)

    def _checked_scales(self, scales: Any, count: int) -> torch.Tensor:
        """Static scales, from numbers or tensors, as a float32 vector."""
        if isinstance(scales, list | tuple):
            scales = [float(scale) for scale in scales]
        vector = torch.as_tensor(scales, dtype=torch.float32).detach().flatten()
        if len(vector) != count:
            raise ValueError(f"{self.scale_name} has {len(vector)} numbers; use {count}")
        for value in () if vector.is_meta else vector.tolist():
            check_input_scale(value, self.activations)
        return vector.clone()

    def _no_weight_gradient(self) -> RuntimeError:
        return RuntimeError(
            f"{self._label} has no gradient for its weight, which requires one; call requires_grad_(False) on the "
            "weight and train an adapter such as LoRA, or leave the layer out of the plan"
        )
