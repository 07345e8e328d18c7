"""Our own file format. Every later release must read what this one writes.

Version 1 is safetensors. A QTensor `x` is the tensors `x:data` and `x:scale`, in the plain layout. The metadata
holds the version, and a JSON object that gives each QTensor's format.
"""

import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from .._tensor.qtensor import QTensor
from .shards import Shards

Value = QTensor | torch.Tensor
StrPath = str | os.PathLike[str]

VERSION = 1
_VERSION_KEY = "narrowgemm.format_version"
_QUANTIZED_KEY = "narrowgemm.quantized"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name beside `path` for a file or folder, which takes its place only if the block ends well."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {str(path.parent)!r} does not exist")
    partial = path.with_name(f".narrowgemm-{secrets.token_hex(6)}.partial")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True) if partial.is_dir() else partial.unlink(missing_ok=True)


def stored_tensors(tensors: Mapping[str, Value]) -> dict[str, torch.Tensor]:
    """Under their names on disk."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a {type(tensors).__name__}; use a dict of tensors, such as model.state_dict()")
    stored: dict[str, torch.Tensor] = {}
    for name, value in tensors.items():
        if not isinstance(name, str) or not isinstance(value, QTensor | torch.Tensor):
            raise TypeError(f"tensors[{name!r}] is a {type(value).__name__}; use text keys, and tensors or QTensors")
        if name == "__metadata__" or name.endswith((":data", ":scale")):
            raise ValueError(f"the name {name!r} is reserved by the file format; use another")
        if value.device.type == "meta":
            raise ValueError(f"tensors[{name!r}] is on the meta device, so it has no values to save")
        if isinstance(value, QTensor):
            plain = value.plain().to("cpu")
            stored |= {f"{name}:data": plain.data, f"{name}:scale": plain.scale}
        else:
            stored[name] = value.detach().cpu()
    return stored


def _unshared(stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory, as tied weights do."""
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in stored.items()}
    kept = set(owners.values())
    dense = {name: tensor.resolve_conj().resolve_neg().contiguous() for name, tensor in stored.items()}
    return {name: tensor if name in kept else tensor.clone() for name, tensor in dense.items()}


def save(tensors: Mapping[str, Value], path: StrPath) -> None:
    """Write tensors and QTensors to one safetensors file that opens on any device. The write is atomic."""
    stored, path = _unshared(stored_tensors(tensors)), Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder; name a file, such as model.safetensors inside it")
    formats = {name: {"format": value.format.name} for name, value in tensors.items() if isinstance(value, QTensor)}
    metadata = {"format": "pt", _VERSION_KEY: str(VERSION), _QUANTIZED_KEY: json.dumps(formats)}
    with replacing(path) as partial:
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode  # safetensors would make the file private
        try:
            save_file(stored, partial, metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {str(path)!r}: {error}") from None
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.chmod(mode)


def is_native(shards: Shards) -> bool:
    return any(_VERSION_KEY in metadata for metadata in shards.metadata.values())


def _declared_formats(file: Path, metadata: Mapping[str, str]) -> dict[str, str]:
    version = metadata.get(_VERSION_KEY, str(VERSION))
    if version != str(VERSION):
        advice = "; upgrade narrowgemm, since the file is newer" * (version.isdecimal() and int(version) > VERSION)
        raise ValueError(f"{str(file)!r} has format version {version}, and this release reads {VERSION}{advice}")
    try:
        return {name: record["format"] for name, record in json.loads(metadata.get(_QUANTIZED_KEY, "{}")).items()}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError(f"{str(file)!r} is damaged: its metadata {_QUANTIZED_KEY!r} lists no formats") from None


def read_native(shards: Shards) -> dict[str, Value]:
    formats: dict[str, str] = {}
    for file, metadata in shards.metadata.items():
        formats |= _declared_formats(file, metadata)
    for name in shards.headers:
        if name.endswith((":data", ":scale")) and name.rpartition(":")[0] not in formats:
            raise ValueError(f"the file is damaged: its metadata gives no format for {name!r}")
    values: dict[str, Value] = {}
    for name, format in formats.items():
        try:
            values[name] = QTensor.from_parts(shards.read(f"{name}:data"), shards.read(f"{name}:scale"), format)
        except KeyError as missing:
            raise ValueError(f"the file is damaged: the tensor {missing} is missing") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"the file's {name!r} contradicts its metadata: {error}") from None
    return values | {name: shards.read(name) for name in shards.headers if not name.endswith((":data", ":scale"))}
