"""The safetensors files of one checkpoint: finding them, and mapping their tensors."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from .documents import read_json

INDEX_SUFFIX = ".safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

_ATTEMPTS = 100
_USUAL_STEMS = ("model", "diffusion_pytorch_model")
_NUMBERED = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})\.safetensors")


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_ino, status.st_ctime_ns


def _mapped(file: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """A file's tensors and metadata.

    safetensors finds the file by name for its header and again for its data, so a save may replace it in between.
    """
    for _ in range(_ATTEMPTS):
        before = _identity(file)
        try:
            with safe_open(file, "pt") as opened:
                if _identity(file) == before:
                    return {name: opened.get_tensor(name) for name in opened.keys()}, opened.metadata() or {}  # noqa: SIM118
        except (SafetensorError, RuntimeError) as error:
            if _identity(file) != before:
                continue
            if file.suffix in PICKLE_SUFFIXES:
                cause = "is not a safetensors file, and nothing is unpickled here"
            else:
                cause = "is truncated, damaged or not a safetensors file"
            raise ValueError(f"{str(file)!r} {cause} ({' '.join(str(error).split())})") from None
    raise OSError(f"{str(file)!r} keeps changing; open it once it is written")


def _indexed(index: Path) -> dict[str, Path]:
    places = read_json(index).get("weight_map")
    if not places or not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ValueError(f"{str(index)!r} has no 'weight_map' from tensors' names to files' names")
    for name in set(places.values()):
        spelled = PureWindowsPath(name)  # reads both kinds of slash
        if spelled.anchor or ".." in spelled.parts:
            raise ValueError(f"{str(index)!r} points to {name!r}, which is outside its folder")
    return {tensor: index.parent / name for tensor, name in places.items()}


def _entry_of(folder: Path) -> Path:
    """The index or file that stands for a folder's checkpoint. The usual names rank as they do in transformers."""
    found = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    files = [path for path in found if path.suffix == ".safetensors"]
    for candidates in (
        [path for path in files if path.stem in _USUAL_STEMS],
        [path for path in found if path.name in [stem + INDEX_SUFFIX for stem in _USUAL_STEMS]],
        [path for path in found if path.name.endswith(INDEX_SUFFIX)],
        list({_NUMBERED.sub(r"\1 of \3", path.name): path for path in files}.values()),
    ):
        if len(candidates) > 1:
            listed = ", ".join(path.name for path in candidates[:4])
            raise ValueError(f"{str(folder)!r} holds several checkpoints ({listed}); name one of them")
        if candidates:
            return candidates[0]
    advice = ""
    if any(path.suffix in PICKLE_SUFFIXES for path in found):
        advice = "; its other weights are pickles, which are not read"
    elif (folder / "model_index.json").exists():
        advice = "; it is a pipeline, so name the folder of one of its models, such as its transformer"
    raise FileNotFoundError(f"{str(folder)!r} holds no safetensors file{advice}")


def _has_shards_beside(entry: Path) -> bool:
    """Whether a whole set of shards lies beside this single file, as after saving twice into one folder."""
    index = entry.with_name(entry.stem + INDEX_SUFFIX)
    if entry.suffix != ".safetensors" or not index.exists():
        return False
    files = set(_indexed(index).values())
    return entry not in files and all(file.exists() for file in files)


def _numbered_series(file: Path) -> list[Path]:
    """All the shards of which `file` is one, by their names."""
    numbered = _NUMBERED.fullmatch(file.name)
    if numbered is None:
        return [file]
    stem, own, count = numbered.groups()
    name = f"{stem}-{{:0{len(own)}}}-of-{count}.safetensors"
    first = 0 if file.with_name(name.format(0)).exists() else 1
    return [file.with_name(name.format(number)) for number in range(first, int(count) + 1)]


@dataclass(frozen=True)
class Shards:
    """`tensors` are views of the mapped files, which are read when touched. Copy what must outlive them.

    `folder` is where the config of these tensors would be; None for a file that stands alone.
    """

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    metadata: dict[Path, dict[str, str]] = field(default_factory=dict)
    folder: Path | None = None

    @staticmethod
    def at(path: Path) -> "Shards":
        """`path` is a safetensors file, an index or a folder."""
        if not path.exists():
            raise FileNotFoundError(f"{str(path)!r} does not exist; name a safetensors file or a checkpoint's folder")
        entry = _entry_of(path) if path.is_dir() else path
        if path.is_dir() and _has_shards_beside(entry):
            listed = f"{entry.name}, {entry.stem}{INDEX_SUFFIX}"
            raise ValueError(f"{str(path)!r} holds several checkpoints ({listed}); name one of them")
        places = _indexed(entry) if entry.name.endswith(".index.json") else {}
        files = sorted(set(places.values())) or (_numbered_series(entry) if path.is_dir() else [entry])
        whole = path.is_dir() or places or entry.name.partition(".")[0] in _USUAL_STEMS
        shards = Shards.of(files, entry.parent if whole else None, places)
        for name, file in places.items():
            if name not in shards.tensors:
                raise ValueError(f"{str(entry)!r} puts {name!r} in {file.name!r}, which does not hold it")
        return shards

    @staticmethod
    def of(files: Iterable[Path], folder: Path | None, places: dict[str, Path] | None = None) -> "Shards":
        """`places` is an index, which decides between files that hold the same name."""
        shards, homes = Shards(folder=folder), dict[str, Path]()
        for file in files:
            if not file.is_file():
                raise FileNotFoundError(f"the shard {str(file)!r} is missing")
            tensors, shards.metadata[file] = _mapped(file)
            if places:
                tensors = {name: tensor for name, tensor in tensors.items() if places.get(name, file) == file}
            if name := next((name for name in tensors if name in homes), None):
                raise ValueError(f"{name!r} is in both {homes[name].name!r} and {file.name!r}")
            homes |= dict.fromkeys(tensors, file)
            shards.tensors.update(tensors)
        return shards

    def document(self, name: str = "config.json") -> dict[str, Any]:
        """A JSON file beside the tensors; empty if there is none."""
        path = self.folder and self.folder / name
        return read_json(path) if path and path.exists() else {}
