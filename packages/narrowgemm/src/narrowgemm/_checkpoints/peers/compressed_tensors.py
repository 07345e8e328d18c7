"""Checkpoints in the compressed-tensors format, as llm-compressor writes them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from narrowgemm_formats import Format, ceil_div

from ..._tensor.qtensor import QTensor
from ..documents import field, names
from ..weights import Weight
from .layer import (
    Peer,
    StoredLayer,
    Tensors,
    block_of,
    check_sylvester,
    int4_data,
    matches_expression,
    named_like_embedding,
    rotated_in_blocks,
    unpacked_int4,
    unquantized_by,
    weight_of,
    with_activations,
)

_ELEMENTS = {("float", 4): "e2m1", ("float", 8): "e4m3fn", ("int", 4): "int4", ("int", 8): "int8"}
_EXCESS = {"int4": 0x88, "int8": 0x80}  # packed integers are stored plus half their range


def _format(spec: Mapping[str, Any], what: str) -> Format:
    kind, bits, strategy = field(spec, "type", str), field(spec, "num_bits", int), field(spec, "strategy", str)
    if (kind, bits) not in _ELEMENTS:
        raise ValueError(f"its {what} are {bits}-bit {kind}, which is not supported")
    if (kind, bits, strategy, spec.get("group_size")) == ("float", 4, "tensor_group", 16):
        return Format.of("nvfp4")
    block: tuple[int | None, int | None]
    if strategy == "tensor":
        block = (None, None)
    elif strategy == ("channel" if what == "weights" else "token"):
        block = (1, None)
    elif strategy == "group":
        block = (1, field(spec, "group_size", int))
    elif strategy == "block":
        block = block_of(field(spec, "block_structure", list))
    else:
        named = ", which only NVFP4's groups of 16 may" if strategy == "tensor_group" else ", which no format has"
        raise ValueError(f"its {what} use the strategy {strategy!r}{named}")
    microscaled = spec.get("scale_dtype") == "torch.uint8" or (kind, bits, block) == ("float", 4, (1, 32))
    return Format(element=_ELEMENTS[kind, bits], scale="e8m0" if microscaled else "float32", block=block)


def _closeness(name: str, target: str) -> int:
    """A name beats an expression, which beats a class. Every quantized matrix is taken for a Linear."""
    return 3 if target == name else 2 if matches_expression(name, target) else int(target == "Linear")


def _packed_integers(layer: StoredLayer, format: Format) -> torch.Tensor:
    words = layer.take("weight_packed", [torch.int32], 2)
    shape = layer.take("weight_shape", [torch.int64, torch.int32], 1).tolist()
    if len(shape) != 2 or list(words.shape) != [shape[0], ceil_div(shape[1], 4 * format.per_byte)]:
        raise ValueError(
            f"the config contradicts its tensors: weight_packed has shape {list(words.shape)}, "
            f"which is not {format.element} of weight_shape {shape}"
        )
    data = words.view(torch.uint8)[:, : format.data_shape(shape)[1]] ^ _EXCESS[format.element]
    return data if format.element == "int4" else data.view(torch.int8)


def _data(layer: StoredLayer, format: Format) -> torch.Tensor:
    if format.element == "e2m1":
        return layer.data("weight_packed", format)
    if format.element in _EXCESS and "weight_packed" in layer.left:
        return _packed_integers(layer, format)
    if "weight_packed" in layer.left:
        raise ValueError(f"the config says {format.element}, but it has a weight_packed, which holds other types")
    if format.element != "int4":
        return layer.data("weight", format)
    values = layer.take("weight", [torch.int8], 2)
    if ((values < -8) | (values > 7)).any():
        raise ValueError("the config says 4 bits, but its weight has values outside -8 to 7")
    return int4_data(values)


def _zero_point(layer: StoredLayer, format: Format, rows: int, required: bool) -> torch.Tensor | None:
    """Packed ones lie along N."""
    part = "weight_zero_point"
    if format.element not in _EXCESS:
        layer.refuse_zero_points(part, required)
    if format.element not in _EXCESS or not (required or part in layer.left):
        return None
    stored = layer.take(part, [torch.int8, torch.int32])
    if stored.dtype == torch.int8:
        return stored
    if stored.ndim != 2:
        raise ValueError(f"its {part} has shape {list(stored.shape)}, but packed ones have 2 dimensions")
    if format.element == "int4":
        return unpacked_int4(stored.T, "compressed_tensors", (stored.shape[1], rows)).T
    codes = stored.T.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return (codes[:, :rows] ^ _EXCESS["int8"]).view(torch.int8).T


def _weight(layer: StoredLayer, spec: Mapping[str, Any]) -> QTensor:
    format = _format(spec, "weights")
    data, scale = _data(layer, format), layer.scale("weight_scale", format)
    zero_point = _zero_point(layer, format, len(data), not field(spec, "symmetric", bool, True))
    global_scale = 1 / layer.number("weight_global_scale") if format.global_scale else None
    q = weight_of(data, scale, format, zero_point, global_scale)
    layer.refuse_act_order("weight_g_idx", q)
    return q


class _Rotation(NamedTuple):
    """One that is applied to layers' inputs as the model runs. A `size` of None is the whole of K."""

    group: str
    size: int | None
    targets: list[str]
    ignore: list[str]

    def reaches(self, name: str) -> bool:
        targeted, ignored = (any(_closeness(name, key) for key in keys) for keys in (self.targets, self.ignore))
        return targeted and not ignored


def _rotations(config: Mapping[str, Any]) -> list[_Rotation]:
    """A transform whose location is a weight has been applied already."""
    found = []
    for name, group in field(field(config, "transform_config", dict, {}), "config_groups", dict, {}).items():
        for use in field(group, "apply", list, []):
            location, kind = field(use, "location", str), field(group, "type", str)
            if location in ("weight_input", "weight_output"):
                continue
            if location != "input" or kind != "hadamard" or field(group, "randomize", bool, False):
                raise ValueError(
                    f"its transform {name!r} applies a {'permuted ' * bool(group.get('randomize'))}{kind} matrix to "
                    f"the {location} of {names(use, 'targets')}; only plain Hadamard rotations of inputs are supported"
                )
            size = field(group, "head_dim", int, None)
            found.append(_Rotation(name, size, names(use, "targets"), names(use, "ignore")))
    return found


class CompressedTensors(Peer):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.rotations, self.ignored = _rotations(config), set(names(config, "ignore"))
        self.ignored_kinds = [target for target in self.ignored if target == "Linear" or target.startswith("re:")]
        if (sparse := field(field(config, "sparsity_config", dict, {}), "format", str, "dense")) != "dense":
            raise ValueError(f"the checkpoint is stored as {sparse!r}, and sparse storage is not supported")

    def tidy(self, tensors: Tensors, layers: Sequence[str]) -> None:
        """A rotation's matrix is stored once, below any one of its layers."""
        for suffix in {f".{rotation.group}_input.weight" for rotation in self.rotations}:
            for name in [name for name in tensors if name.endswith(suffix)]:
                check_sylvester(f"the rotation {name!r}", tensors.pop(name))
        matrices = {
            name.removesuffix(".weight") for name in tensors if name.endswith(".weight") and tensors[name].ndim == 2
        }
        for name in sorted(matrices - set(layers)):
            if not named_like_embedding(name) and any(rotation.reaches(name) for rotation in self.rotations):
                raise ValueError(f"layer {name!r}: its input is rotated, which only a quantized layer's may be")

    def _group(self, name: str) -> Any:
        if name in self.ignored or any(_closeness(name, target) for target in self.ignored_kinds):
            raise unquantized_by("ignore")
        groups = field(self.config, "config_groups", dict).values()
        ranked = [(_closeness(name, target), group) for group in groups for target in names(group, "targets")]
        closest = max((closeness for closeness, _ in ranked), default=0)
        if not closest:
            raise unquantized_by("targets")
        return next(group for closeness, group in ranked if closeness == closest)

    def read(self, layer: StoredLayer) -> Weight:
        group = self._group(layer.name)
        if group.get("output_activations"):
            raise ValueError("its outputs are quantized, which is not supported")
        q, inputs = _weight(layer, field(group, "weights", dict)), field(group, "input_activations", dict, None)
        sizes = [rotation.size or q.shape[-1] for rotation in self.rotations if rotation.reaches(layer.name)]
        if len(sizes) > 1:
            raise ValueError(f"its input is rotated {len(sizes)} times, and only one rotation is supported")
        q = rotated_in_blocks(q, sizes[0]) if sizes else q
        if inputs is None:
            return with_activations(q, None)
        activations = _format(inputs, "activations")
        if not field(inputs, "symmetric", bool, True):
            raise ValueError("its activations have zero points, which only weights may have")
        if activations.global_scale:
            return with_activations(q, activations, 1 / layer.number("input_global_scale"))
        return with_activations(q, activations, None if field(inputs, "dynamic", bool) else layer.number("input_scale"))
