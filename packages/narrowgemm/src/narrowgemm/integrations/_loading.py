"""What `from_pretrained` does in both libraries: deciding which layers are quantized, and making them one by one."""

import re
import warnings
from collections.abc import Iterator, Mapping
from itertools import takewhile

import torch
from torch.utils.hooks import RemovableHandle

from narrowgemm_formats import Format

from .._checkpoints.checkpoint import Checkpoint
from .._checkpoints.fitting import (
    drop_zero_biases,
    fill_ties,
    float_state,
    is_optional,
    is_spare,
    module_of,
    take_cache_scales,
    tied_names,
    unscaled_fault,
)
from .._checkpoints.layers import Device, calibration_faults, expand_routers, planned_layer, stored_layer, stored_layers
from .._tensor.dtypes import STORAGE
from ..nn import Scheme
from ..nn._model import planned_schemes
from ..nn._module import QuantizedModule
from ..nn._plan import Plan, refuse
from ..nn._replace import oriented, weight_names

_IN_A_BLOCK = re.compile(r"\.\d+\.")


def _quantized_size(format: Format, shape: torch.Size) -> int:
    data, scales = (torch.Size(sizes).numel() for sizes in (format.data_shape(shape), format.scale_shape(shape)))
    return data + scales * (STORAGE[format.scale].itemsize + format.zero_point)


def _without_values(layer: torch.nn.Module, state: dict[str, torch.Tensor], prefix: str, metadata: object) -> None:
    for name in takewhile(lambda name: name.startswith(prefix), reversed(list(state))):
        state[name] = state[name].to("meta")


def list_names_only(model: torch.nn.Module) -> list[RemovableHandle]:
    """Until these hooks are removed, the layers on a GPU put no values in the model's state dict.

    The libraries take state dicts while they load, only for the names. Each would hold a plain copy of every weight.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, QuantizedModule)]
    on_gpu = [layer for layer in layers if next(layer.parameters()).device.type not in ("cpu", "meta")]
    return [layer.register_state_dict_post_hook(_without_values) for layer in on_gpu]  # type: ignore[no-untyped-call]


class Loading:
    """Fills the quantized layers of an empty `model`, from a checkpoint that has the model's names.

    With a `plan`, the checkpoint's float layers are quantized. The library loads `rest`.
    """

    def __init__(self, model: torch.nn.Module, checkpoint: Checkpoint, plan: Plan | None) -> None:
        self.checkpoint, self.modules = checkpoint, dict(model.named_modules(remove_duplicate=False))
        self.schemes: Mapping[str, Scheme] = {}
        if plan is not None:
            if checkpoint.weights:
                raise ValueError("the checkpoint is already quantized; open it with NarrowgemmConfig() and no plan")
            self.schemes = planned_schemes(model, plan)
            refuse("nothing was quantized", calibration_faults(self.schemes))
        expand_routers(checkpoint, self.modules)
        self.layers = dict.fromkeys(self.schemes or stored_layers(checkpoint, self.modules))
        state = float_state(model)
        drop_zero_biases(checkpoint, state)
        ties = tied_names(model, state)
        fill_ties(checkpoint, ties, self.layers)
        if unused_scales := take_cache_scales(checkpoint, state):
            warnings.warn(unused_scales, stacklevel=2)
        self.rest = {name: x for name, x in checkpoint.tensors.items() if module_of(name) not in self.layers}
        if checkpoint.weights:
            tied = {name for names in ties if any(other in self.rest for other in names) for name in names}
            refuse("the checkpoint does not fit the model", self._faults(model, state, tied))

    def _faults(self, model: torch.nn.Module, state: Mapping[str, torch.Tensor], tied: set[str]) -> list[str]:
        """The libraries only log what does not fit. That suits a new head, but here it would hide wrong weights."""
        faults = [
            fault for name, x in self.rest.items() if name in state and (fault := unscaled_fault(name, x, state[name]))
        ]
        if not self.layers:
            faults.append(f"it has no place for the quantized weights, such as {next(iter(self.checkpoint.weights))!r}")
        present = {*self.rest, *tied}
        faults += [
            f"{name!r} is in the model but not in the checkpoint"
            for name in state
            if name not in present
            and module_of(name) not in self.layers
            and _IN_A_BLOCK.search(name)
            and not is_optional(model, name)
        ]
        unsaved = dict(model.named_buffers())  # which older checkpoints hold, such as causal masks
        return faults + [
            f"{name!r} is in the checkpoint, and may change its layer's values, but is not in the model"
            for name in self.rest
            if self.checkpoint.from_peer and name not in state and name not in unsaved and not is_spare(model, name)
            if self._lies_in_a_layer_or_block(name)
        ]

    def _lies_in_a_layer_or_block(self, name: str) -> bool:
        """Of the model's. A head or a block that it lacks changes nothing in it."""
        module, block = self.modules.get(module_of(name)), _IN_A_BLOCK.search(name)
        if module is not None and weight_names(module):
            return True
        return block is not None and name[: block.end() - 1] in self.modules

    def sizes(self) -> dict[str, int]:
        """The bytes that each quantized parameter will take."""
        sizes = {name: weight.nbytes for name, weight in self.checkpoint.weights.items()}
        for name, scheme in self.schemes.items():
            old = self.modules[name]
            for key in weight_names(old):
                sizes[f"{name}.{key}"] = _quantized_size(
                    Format.of(scheme.weights), oriented(old, getattr(old, key)).shape
                )
        return sizes

    def new_layers(self, devices: Mapping[str, Device]) -> Iterator[tuple[str, QuantizedModule]]:
        """Only one layer's floats are in memory at a time."""
        for name in self.layers:
            try:
                if name in self.schemes:
                    layer = planned_layer(name, self.modules, self.schemes[name], self.checkpoint, devices[name])
                else:
                    layer = stored_layer(name, self.modules, self.checkpoint, devices[name])
            except (TypeError, ValueError) as error:
                raise ValueError(f"layer {name!r}: {error}") from None
            yield name, layer

    def unplaced(self) -> list[str]:
        """Once the layers are made: what the checkpoint holds for layers that this model lacks, such as a head."""
        return [*self.checkpoint.weights, *(name for name in self.checkpoint.tensors if name not in self.rest)]
