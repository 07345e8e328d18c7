"""Quantizing a checkpoint on disk by a plan. One input tensor and one output shard are in memory at a time."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from .._ops.quantize import quantize
from .._tensor.qtensor import QTensor
from ..nn import Scheme
from ..nn._plan import Plan, match_plan, read_plan, refuse, shape_fault
from ..nn._scheme import CALIBRATED
from ..nn._stored import SCHEME_KEY, stored_scheme
from .checkpoint import quantization_config, quantized_layers
from .gpt_oss import expert_parts
from .native import Value, replacing, save, stored_tensors
from .shards import FLOAT_TYPES, INDEX_SUFFIX, Shards

# A file does not say which of its matrices are lookup tables, so their usual names do.
_EMBEDDING = re.compile(r"(^|[._])(embed_tokens|embed_positions|embeddings?|embed|wte|wpe|shared|attention_bias)$")
_STEM = "narrowgemm"  # under the usual name, from_pretrained would open it and leave the layers' weights random
_COMPANION = re.compile(r"LICENSE|NOTICE|.*(?<!\.index)\.(json|txt|model|tiktoken|jinja|md|py)")


@dataclass(frozen=True)
class Converted:
    quantized: int
    left_alone: list[str]
    bytes_before: int
    bytes_after: int


def _linear_layers(shards: Shards) -> tuple[dict[str, str], dict[str, str]]:
    """Each linear layer with the name of its weight, and what every other name is."""
    layers, others = {}, {}
    for name, header in shards.headers.items():
        layer, _, part = name.rpartition(".")
        others[name] = "a tensor; patterns match layers' names, without the last part"
        if layer and part == "weight" and len(header.shape) == 2 and not _EMBEDDING.search(layer):
            layers[layer] = name
        elif part == "weight":
            others[layer] = "an embedding" if len(header.shape) == 2 else "not a matrix"
    config, tables = shards.config(), [name for name in shards.headers if name.endswith("embed_tokens.weight")]
    has_head = "ForCausalLM" in str(config.get("architectures")) and config.get("tie_word_embeddings", True)
    if has_head and len(tables) == 1 and not any(name.endswith("lm_head") for name in layers):
        layers["lm_head"] = tables[0]
    return layers, others


def _checked_schemes(shards: Shards, plan: Plan) -> dict[str, tuple[str, Scheme | None]]:
    ours = any(name.endswith((":data", SCHEME_KEY)) for name in shards.headers)
    if ours or quantization_config(shards) or quantized_layers(shards) or expert_parts(shards):
        raise ValueError("the source is already quantized; open it with narrowgemm.load_model, or convert the original")
    layers, others = _linear_layers(shards)
    schemes, faults, overruled = match_plan(read_plan(plan), layers, others)
    faults += overruled  # a tool that sorts a JSON file's keys puts "*" first
    for name, scheme in schemes.items():
        header = shards.headers[layers[name]]
        if scheme is not None and scheme.input_scale == CALIBRATED:
            faults.append(f"layer {name!r}: calibrating runs the model, so use quantize_model, or give a number")
        elif scheme is not None and (fault := shape_fault(scheme, header.shape, FLOAT_TYPES[header.dtype])):
            faults.append(f"layer {name!r}: {fault}")
    if not faults and not any(schemes.values()):
        faults.append("the plan quantizes no layer")
    refuse("nothing was converted (a plan entry of null leaves a layer alone)", faults)
    return {name: (layers[name], scheme) for name, scheme in schemes.items()}


def _quantized_layer(name: str, weight: torch.Tensor, scheme: Scheme) -> dict[str, Value]:
    if not weight.isfinite().all():
        raise ValueError(f"layer {name!r}: its weight holds a NaN or an infinity; nothing was converted")
    q: QTensor = quantize(weight, scheme.weights, rounding=scheme.weight_rounding).to("cpu")
    static = {} if scheme.input_scale is None else {"input_scale": torch.tensor([scheme.input_scale]).float()}
    parts: dict[str, Value] = {"weight": q, SCHEME_KEY: stored_scheme(scheme), **static}
    return {f"{name}.{part}": value for part, value in parts.items()}


def _write_shard(
    shards: Shards,
    file: Path,
    target: Path,
    users: Mapping[str, tuple[str, Scheme]],
    device: str,
    done: Callable[[], object],
) -> dict[str, int]:
    """Returns the size of each tensor on disk. `users` gives the layer that quantizes a tensor, if one does."""
    tensors: dict[str, Value] = {}
    for name in (name for name, header in shards.headers.items() if header.file == file):
        layer, scheme = users.get(name, (None, None))
        if name != f"{layer}.weight":
            tensors[name] = shards.read(name)
        if layer is not None and scheme is not None:
            tensors |= _quantized_layer(layer, shards.read(name).to(device), scheme)
        done()
    save(tensors, target)
    return {name: tensor.nbytes for name, tensor in stored_tensors(tensors).items()}


def _check_destination(destination: Path, count: int) -> None:
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise FileExistsError(f"{str(destination)!r} already exists; name a new file or folder, or an empty folder")
    if destination.is_dir() and destination.samefile("."):
        raise ValueError("the destination is the current folder, which would be replaced; name another")
    if destination.suffix == ".safetensors" and count > 1:
        raise ValueError(f"the source has {count} shards, so the destination must be a folder, not one file")


def convert(source: Path, destination: Path, plan: Plan, device: str) -> Converted:
    """`destination` is a file if it ends in .safetensors, else a folder. It appears whole or not at all."""
    shards = Shards.at(source)
    files = list(shards.metadata)
    _check_destination(destination, len(files))
    schemes = _checked_schemes(shards, plan)
    users = {tensor: (layer, scheme) for layer, (tensor, scheme) in schemes.items() if scheme is not None}
    with replacing(destination) as partial, tqdm(total=len(shards.headers), desc="Converting", unit="tensor") as bar:
        targets = [partial]
        if destination.suffix != ".safetensors":
            partial.mkdir()
            numbers = [f"-{i:05}-of-{len(files):05}" for i in range(1, len(files) + 1)] if len(files) > 1 else [""]
            targets = [partial / f"{_STEM}{number}.safetensors" for number in numbers]
            for companion in shards.folder.iterdir() if shards.folder and shards.config() else ():
                if companion.is_file() and _COMPANION.fullmatch(companion.name):
                    shutil.copyfile(companion, partial / companion.name)
        places, total = dict[str, str](), 0
        for file, target in zip(files, targets, strict=True):
            sizes = _write_shard(shards, file, target, users, device, bar.update)
            places |= dict.fromkeys(sizes, target.name)
            total += sum(sizes.values())
        if len(files) > 1:
            index = {"metadata": {"total_size": total}, "weight_map": places}
            (partial / f"{_STEM}{INDEX_SUFFIX}").write_text(json.dumps(index, indent=2))
    left_alone = [layer for layer, (_, scheme) in schemes.items() if scheme is None]
    return Converted(len(users), left_alone, sum(file.stat().st_size for file in files), total)
