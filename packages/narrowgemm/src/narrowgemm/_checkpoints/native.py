"""Our own file format. Every later release must read what this one writes.

It is safetensors. A QTensor `x` is the tensors `x:data`, `x:scale` and so on for its other parts, in the plain layout.
The metadata holds the version, and a JSON object that describes each QTensor. Version 1 has only data and scales.
"""

import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from .._tensor.qtensor import PARTS, QTensor, unwrapped
from .shards import Shards

Value = QTensor | torch.Tensor
StrPath = str | os.PathLike[str]

VERSION = 2
_VERSION_KEY = "narrowgemm.format_version"
_QUANTIZED_KEY = "narrowgemm.quantized"
_USUAL_PARTS = ("data", "scale")
_RESERVED = (":data", ":scale")


def _description(q: QTensor) -> dict[str, Any]:
    others = {"parts": [part for part in q.parts if part not in _USUAL_PARTS], "hadamard": q.hadamard}
    return {"format": q.format.name} | {key: value for key, value in others.items() if value}


def _on_disk(tensors: Mapping[str, Value]) -> tuple[dict[str, torch.Tensor], dict[str, dict[str, Any]]]:
    """The tensors under their names on disk, and the description of each QTensor."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a {type(tensors).__name__}; use a dict of tensors, such as model.state_dict()")
    stored, descriptions = dict[str, torch.Tensor](), {}
    for name, given in tensors.items():
        value = unwrapped(given)
        if not isinstance(name, str) or not isinstance(value, QTensor | torch.Tensor):
            raise TypeError(f"tensors[{name!r}] is a {type(value).__name__}; use text keys, and tensors or QTensors")
        if name == "__metadata__" or name.endswith(_RESERVED):
            raise ValueError(f"the name {name!r} is reserved by the file format; use another")
        if value.device.type == "meta":
            raise ValueError(f"tensors[{name!r}] is on the meta device, so it has no values to save")
        if isinstance(value, QTensor):
            parts = {f"{name}:{key}": part for key, part in value.plain().to("cpu").parts.items()}
            if taken := next((key for key in parts if key in tensors), None):
                raise ValueError(f"the name {taken!r} is reserved by the file format; use another")
            stored |= parts
            descriptions[name] = _description(value)
        else:
            stored[name] = value.detach().cpu()
    return stored, descriptions


def stored_names(tensors: Mapping[str, Value]) -> list[str]:
    return list(_on_disk(tensors)[0])


def _unshared(stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory, as tied weights do."""
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in stored.items()}
    kept = set(owners.values())
    dense = {name: tensor.resolve_conj().resolve_neg().contiguous() for name, tensor in stored.items()}
    return {name: tensor if name in kept else tensor.clone() for name, tensor in dense.items()}


def write_tensors(tensors: dict[str, torch.Tensor], path: Path, metadata: Mapping[str, str]) -> None:
    """A plain safetensors file, atomically. A link at `path` is replaced, since others may share what it points to."""
    if path.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder; name a file, such as model.safetensors inside it")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {str(path.parent)!r} does not exist")
    partial = path.with_name(f".narrowgemm-{secrets.token_hex(6)}.partial")
    try:
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode  # safetensors would make the file private
        partial.chmod(0o600)
        save_file(_unshared(tensors), partial, {"format": "pt", **metadata})
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.chmod(mode)
        partial.replace(path)
    except SafetensorError as error:
        raise OSError(f"could not write {str(path)!r}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)


def save(tensors: Mapping[str, Value], path: StrPath) -> None:
    """Write tensors and QTensors to one safetensors file that opens on any device. The write is atomic."""
    stored, descriptions = _on_disk(tensors)
    version = VERSION if any(len(description) > 1 for description in descriptions.values()) else 1
    write_tensors(stored, Path(path), {_VERSION_KEY: str(version), _QUANTIZED_KEY: json.dumps(descriptions)})


def is_native(shards: Shards) -> bool:
    return any(_VERSION_KEY in metadata for metadata in shards.metadata.values())


def _descriptions(file: Path, metadata: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    version = metadata.get(_VERSION_KEY, "1")
    if version not in [str(known) for known in range(1, VERSION + 1)]:
        advice = "; upgrade narrowgemm, since the file is newer" * (version.isdecimal() and int(version) > VERSION)
        raise ValueError(f"{str(file)!r} has format version {version}, and this release reads up to {VERSION}{advice}")
    try:
        descriptions: dict[str, dict[str, Any]] = json.loads(metadata.get(_QUANTIZED_KEY, "{}"))
        if all(entry["format"] and {*entry.get("parts", ())} <= {*PARTS} for entry in descriptions.values()):
            return descriptions
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise ValueError(f"{str(file)!r} is damaged: its metadata {_QUANTIZED_KEY!r} does not describe tensors")


def read_native(shards: Shards) -> dict[str, Value]:
    """Views of the files, as in `shards`."""
    rest, values = dict(shards.tensors), dict[str, Value]()
    for file, metadata in shards.metadata.items():
        for name, description in _descriptions(file, metadata).items():
            try:
                keys = (*_USUAL_PARTS, *description.get("parts", ()))
                parts: dict[str, Any] = {key: rest.pop(f"{name}:{key}") for key in keys}
                values[name] = QTensor.from_parts(
                    format=description["format"], hadamard=description.get("hadamard"), **parts
                )
            except KeyError as missing:
                raise ValueError(f"the file is damaged: the tensor {missing} is missing") from None
            except (TypeError, ValueError) as error:
                raise ValueError(f"the file's {name!r} contradicts its metadata: {error}") from None
    for name in rest:
        if name.endswith(_RESERVED):
            raise ValueError(f"the file is damaged: its metadata gives no format for {name!r}")
    return values | rest
