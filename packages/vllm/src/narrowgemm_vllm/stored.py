"""Checkpoints that `narrowgemm convert` or `save_pretrained` wrote.

Before vLLM's model sees it, a weight becomes one matrix of bytes, in which each row has its own scales. vLLM then
fuses, shards and reorders a linear layer's rows as it would a float weight's: Llama-4's loader, for one, permutes those
of q and k. Cuts along K are made here, and so are those of the experts, which are stored in stacks.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import narrowgemm as ng
from narrowgemm import Format, QTensor
from narrowgemm._tensor.dtypes import as_bytes
from narrowgemm.nn import Scheme
from narrowgemm.nn._scheme import as_scheme
from narrowgemm.nn._stored import SCHEME_KEY, take_weight
from narrowgemm.nn._weight import decoded

from . import vllm_internals
from .rows import as_records, by_row, from_records, record_size
from .sources import Loaded

Named = tuple[str, torch.Tensor]

# vLLM's parameters for these entries. Neither is a stored name, so rewriting twice changes nothing.
_FOR_EACH_PART = {"input_scale": "part_input", "weight_multiplier": "part_multiplier"}
_STACKS = {"gate_up_proj": "w13_", "down_proj": "w2_"}


def _part_names(format: Format) -> list[str]:
    return ["data", "scale", *["zero_point"] * format.zero_point, *["global_scale"] * format.global_scale]


def _add(layer: Any, name: str, shape: Sequence[int], dtype: torch.dtype, **attributes: Any) -> None:
    parameter = torch.nn.Parameter(torch.zeros(*shape, dtype=dtype), requires_grad=False)
    vars(parameter).update(attributes)
    layer.register_parameter(name, parameter)


def _copy(param: torch.Tensor, values: torch.Tensor) -> None:
    """A weight loader. vLLM replays it on a reload, and replaces the argument that is named `param`."""
    if param.shape != values.shape:
        raise ValueError(f"a stored tensor has shape {list(values.shape)}; the model takes {list(param.shape)}")
    param.data.copy_(values)


@dataclass(frozen=True)
class Stored:
    """A layer's source, as those in `sources`. With `dummies`, vLLM fills its parameters with random values."""

    scheme: Scheme
    hadamard: int | None
    smoothed: bool
    dummies: bool = False

    def entries(self, stacked: bool) -> list[str]:
        """The tensors that the checkpoint must have for it."""
        parts = _part_names(Format.of(self.scheme.weights)) + ["multiplier"] * self.smoothed
        scales = [] if self.scheme.input_scale is None else ["input_scales" if stacked else "input_scale"]
        return [f"{weight}_{part}" for weight in (_STACKS if stacked else ["weight"]) for part in parts] + scales

    def _add_weight(self, layer: Any, stem: str, shape: Sequence[int], loader: Any) -> None:
        size = (*shape[:-1], record_size(Format.of(self.scheme.weights), shape[-1]))
        _add(layer, f"{stem}weight", size, torch.uint8, weight_loader=loader, output_dim=0)
        setattr(layer, f"{stem}narrowgemm_k", shape[-1])

    def create_linear(self, layer: Any, widths: Sequence[int], k: int, loader: Any) -> None:
        def load_part(param: torch.Tensor, values: torch.Tensor, shard_id: Any = None) -> None:
            size = param.shape[1]
            own = values.narrow(0, layer.tp_rank * size, size) if len(values) > size else values
            for index in vllm_internals.fused_parts(shard_id, len(widths)):
                _copy(param.data[index], own)

        def load_rows(param: torch.Tensor, rows: torch.Tensor, *shard_id: Any, **named: Any) -> Any:
            """GPT-2's loader transposes a weight, which in its float checkpoints is [K, N]."""
            return loader(param, rows.T if rows.stride(0) < rows.stride(1) else rows, *shard_id, **named)

        self._add_weight(layer, "", (sum(widths), k), load_rows)
        sizes = {
            "input_scale": self.scheme.input_scale and 1,
            "weight_multiplier": self.smoothed and k,
        }
        for name, size in sizes.items():
            if size:
                _add(layer, _FOR_EACH_PART[name], (len(widths), size), torch.float32, weight_loader=load_part)

    def create_experts(self, layer: Any, count: int, hidden: int, inner: int, dtype: torch.dtype) -> None:
        for stem, shape in (("w13_", (count, 2 * inner, hidden)), ("w2_", (count, hidden, inner))):
            self._add_weight(layer, stem, shape, _copy)
            if self.scheme.input_scale is not None:
                _add(layer, stem + _FOR_EACH_PART["input_scale"], (1,), torch.float32, weight_loader=_copy)
            if layer.moe_config.has_bias:
                _add(layer, f"{stem}bias", shape[:2], dtype, weight_loader=_copy)

    def read(self, layer: Any, stem: str, widths: Sequence[int], format: Format) -> Loaded:
        records = getattr(layer, f"{stem}weight").data
        weight = from_records(records, format, getattr(layer, f"{stem}narrowgemm_k"))
        if not stem and not self.dummies and format.block[0] != 1 and not torch.equal(as_records(weight), records):
            raise ValueError(f"vLLM moves its rows between the blocks of {format}; store it with scales for each row")
        scales, multipliers = (getattr(layer, stem + name, None) for name in _FOR_EACH_PART.values())
        if multipliers is not None and (multipliers != multipliers[0]).any() and not self.dummies:
            raise ValueError("vLLM runs its parts as one GEMM, but they were smoothed by different factors")
        return Loaded(
            weight,
            None if scales is None else scales.data.max().reshape(1),
            None if multipliers is None else 1 / multipliers.data[0],
        )


def _load_into(layer: Any, name: str, values: torch.Tensor) -> None:
    parameter = getattr(layer, name, None)
    if parameter is None:
        raise ValueError(f"the checkpoint has a tensor for {layer.layer_name}'s {name}, and the model takes none")
    parameter.weight_loader(parameter, values)


def _load_stack(layer: Any, stem: str, q: QTensor) -> None:
    share = vllm_internals.expert_share(layer)
    local = by_row(q).map(lambda part: as_bytes(part)[share.experts].view(part.dtype))
    along, gate = ("N", vllm_internals.gate_of(layer)) if stem == "w13_" else ("K", None)
    _load_into(layer, f"{stem}weight", as_records(ng.shard(local, along, share.rank, share.ranks, gate)))


def _own_columns(layer: Any, q: QTensor) -> QTensor:
    if q.shape[-1] != layer.input_size:
        raise ValueError(
            f"{layer.prefix} has a K of {q.shape[-1]} in the checkpoint, and {layer.input_size} in the model"
        )
    ranks = layer.input_size // layer.narrowgemm_k
    return q if ranks == 1 else ng.shard(q, "K", layer.tp_rank, ranks)


def _load_expert_bias(layer: Any, stem: str, bias: torch.Tensor) -> None:
    share, gate = vllm_internals.expert_share(layer), vllm_internals.gate_of(layer)
    bias = bias[share.experts]
    if stem == "w2_":
        own = bias if share.rank == 0 else torch.zeros_like(bias)
    else:
        assert gate is not None
        own = bias.unflatten(1, (1 if gate.interleaved else 2, share.ranks, -1))[:, :, share.rank].flatten(1)
    _load_into(layer, f"{stem}bias", own)


def _block(name: str) -> str:
    """The decoder block that a layer is in."""
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else ""


class StoredCheckpoint:
    """`layers` has the quantized ones by their stored names, and `claims` the layer of vLLM's that took each."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        try:
            self.layers = {
                name: Stored(as_scheme(group["scheme"]), group.get("hadamard"), bool(group.get("multiplier")))
                for group in config["groups"]
                for name in group["layers"]
            }
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"the quantization_config is damaged, or is from a newer narrowgemm: {error!r}. "
                "To quantize a float model, give its plan in --additional-config"
            ) from None
        self.stored_names = {name: name for name in self.layers}  # by vLLM's names
        self.claims: dict[str, Any] = {}
        self.dequantized: set[str] = set()  # those that vLLM has built here, and keeps
        self.float_stacks: dict[str, str] = {}  # vLLM's names for experts that are stored in floats
        self._seen: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """vLLM copies its config to other processes, which build their own layers."""
        return vars(self) | {"claims": {}}

    def rename(self, map_name: Callable[[str], str | None]) -> None:
        renamed = {map_name(f"{name}.weight"): stored for name, stored in self.stored_names.items()}
        self.stored_names = {name.rpartition(".")[0]: stored for name, stored in renamed.items() if name}

    def check_complete(self) -> None:
        """vLLM does not look for missing tensors in a quantized model."""
        needed = {
            f"{name}.{entry}"
            for name, layer in self.claims.items()
            for entry in self.layers[name].entries(vllm_internals.is_experts(layer))
        }
        if missing := sorted(needed - self._seen):
            raise ValueError(f"the checkpoint lacks {len(missing)} tensors of quantized layers, first {missing[0]}")

    def for_vllm(self, tensors: Iterable[Named]) -> Iterator[Named]:
        waiting: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in tensors:
            layer, _, entry = name.rpartition(".")
            if tensor.shape == (0,) and tensor.dtype == torch.uint8:  # a stored weight's own entry, under any name
                continue
            if layer not in self.layers and entry in self.float_stacks and tensor.ndim == 3:
                yield f"{layer}.{self.float_stacks[entry]}", tensor
            elif layer not in self.layers or entry in ("weight", "bias", *_STACKS, *_FOR_EACH_PART.values()):
                yield name, tensor
            elif entry != SCHEME_KEY and not self._on_another_stage(layer):
                waiting[layer][entry] = tensor
                self._seen.add(name)
                if layer in self.claims:
                    yield from self._complete_ones(layer, waiting[layer])
        for layer, entries in waiting.items():
            if layer not in self.claims:
                yield f"{layer}.weight", self._in_floats(layer, entries)
            elif entries:
                raise ValueError(f"{layer} has {', '.join(entries)}, which do not make a weight of its stored scheme")

    def _on_another_stage(self, layer: str) -> bool:
        if layer in self.claims or not _block(layer) or not vllm_internals.is_pipelined():
            return False
        return all(_block(here) != _block(layer) for here in (*self.claims, *self.dequantized))

    def _in_floats(self, layer: str, entries: dict[str, Any]) -> torch.Tensor:
        """For a layer that vLLM never quantizes, such as the output head."""
        weight = take_weight(entries, "weight", self.layers[layer].scheme)
        if weight is None:
            raise ValueError(f"the checkpoint has quantized experts in {layer}, and vLLM's model has none of that name")
        return decoded(weight, torch.float32)

    def _complete_ones(self, name: str, entries: dict[str, Any]) -> Iterator[Named]:
        """Takes from a claimed layer's `entries` whatever can be loaded by now."""
        stored, layer = self.layers[name], self.claims[name]
        format, stacked = Format.of(stored.scheme.weights), vllm_internals.is_experts(layer)
        for weight in _STACKS if stacked else ("weight",):
            if int(entries.get(f"{weight}_hadamard", 0)) == (stored.hadamard or 1):
                del entries[f"{weight}_hadamard"]
            if not stored.smoothed and f"{weight}_multiplier" in entries and not len(entries[f"{weight}_multiplier"]):
                del entries[f"{weight}_multiplier"]
            if all(f"{weight}_{part}" in entries for part in _part_names(format)):
                parts = {part: entries.pop(f"{weight}_{part}") for part in _part_names(format)}
                q = QTensor.from_parts(format=format, **parts)
                if stacked:
                    _load_stack(layer, _STACKS[weight], q)
                else:
                    yield f"{name}.weight", as_records(_own_columns(layer, q))
            if stacked and f"{weight}_bias" in entries:
                _load_expert_bias(layer, _STACKS[weight], entries.pop(f"{weight}_bias"))
        if "input_scales" in entries:
            for stem, scale in zip(_STACKS.values(), entries.pop("input_scales").split(1), strict=True):
                _load_into(layer, stem + _FOR_EACH_PART["input_scale"], scale)
        for entry, parameter in _FOR_EACH_PART.items():
            if entry in entries and hasattr(layer, parameter):
                yield f"{name}.{parameter}", entries.pop(entry).flatten().float()
