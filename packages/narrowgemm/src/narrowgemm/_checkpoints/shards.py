"""The safetensors files of one checkpoint: finding them, and reading a tensor at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from .documents import read_json

INDEX_SUFFIX = ".safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}

_USUAL_STEMS = ("model", "diffusion_pytorch_model")
_NUMBERED = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})\.safetensors")


class Header(NamedTuple):
    """`dtype` is as safetensors spells it, such as "BF16" or "F8_E4M3"."""

    file: Path
    dtype: str
    shape: tuple[int, ...]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    if file.suffix in PICKLE_SUFFIXES:
        cause = "is not a safetensors file, and nothing is unpickled here"
    else:
        cause = "is truncated, damaged or not a safetensors file"
    try:
        with safe_open(file, "pt") as tensors:
            yield tensors
    except SafetensorError as error:
        raise ValueError(f"{str(file)!r} {cause} ({' '.join(str(error).split())})") from None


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
    """The index or file that stands for a folder's checkpoint."""
    found = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    usual = [f"{stem}{suffix}" for stem in _USUAL_STEMS for suffix in (INDEX_SUFFIX, ".safetensors")]
    files = [path for path in found if path.suffix == ".safetensors"]
    for candidates in (
        [path for path in found if path.name in usual],
        [path for path in found if path.name.endswith(INDEX_SUFFIX)],
        list({_NUMBERED.sub(r"\1 of \3", path.name): path for path in files}.values()),
    ):
        if len(candidates) > 1:
            listed = ", ".join(path.name for path in candidates[:4])
            raise ValueError(f"{str(folder)!r} holds several checkpoints ({listed}); name one of them")
        if candidates:
            return candidates[0]
    pickled = any(path.suffix in PICKLE_SUFFIXES for path in found)
    raise FileNotFoundError(
        f"{str(folder)!r} holds no safetensors file{'; its other weights are pickles, which are not read' * pickled}"
    )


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
    """`folder` is where the config of these tensors would be; None for a file that stands alone."""

    headers: dict[str, Header]
    metadata: dict[Path, dict[str, str]]
    folder: Path | None

    @staticmethod
    def at(path: Path) -> "Shards":
        """`path` is a safetensors file, an index or a folder."""
        if not path.exists():
            raise FileNotFoundError(f"{str(path)!r} does not exist; name a safetensors file or a checkpoint's folder")
        entry = _entry_of(path) if path.is_dir() else path
        places = _indexed(entry) if entry.name.endswith(".index.json") else {}
        files = sorted(set(places.values())) or (_numbered_series(entry) if path.is_dir() else [entry])
        whole = path.is_dir() or places or entry.name.partition(".")[0] in _USUAL_STEMS
        shards = Shards({}, {}, entry.parent if whole else None)
        for file in files:
            shards._add(file, places)
        for name, file in places.items():
            if name not in shards.headers:
                raise ValueError(f"{str(entry)!r} puts {name!r} in {file.name!r}, which does not hold it")
        return shards

    def _add(self, file: Path, places: dict[str, Path]) -> None:
        if not file.is_file():
            raise FileNotFoundError(f"the shard {str(file)!r} is missing")
        with _opened(file) as tensors:
            self.metadata[file] = tensors.metadata() or {}
            for name in tensors.keys():  # noqa: SIM118
                if places.get(name, file) != file:
                    continue
                if name in self.headers:
                    raise ValueError(f"{name!r} is in both {self.headers[name].file.name!r} and {file.name!r}")
                part = tensors.get_slice(name)
                self.headers[name] = Header(file, part.get_dtype(), tuple(part.get_shape()))

    def read(self, name: str) -> torch.Tensor:
        """A copy, so that it neither keeps the file mapped nor changes with it."""
        with _opened(self.headers[name].file) as tensors:
            tensor: torch.Tensor = tensors.get_tensor(name).clone()
        return tensor

    def config(self) -> dict[str, Any]:
        path = self.folder and self.folder / "config.json"
        return read_json(path) if path and path.exists() else {}
