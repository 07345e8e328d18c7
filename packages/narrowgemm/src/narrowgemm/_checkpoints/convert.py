"""Quantizing a checkpoint on disk by a plan. One float layer and one output shard are in memory at a time."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from ..nn._plan import Plan
from .checkpoint import naming, open_checkpoint
from .converters import ByName, Converter, Entries, for_model, names_a_model
from .native import save
from .shards import INDEX_SUFFIX, PICKLE_SUFFIXES, Shards
from .staging import staged

SHARD_BYTES = 2 * 10**9

_WEIGHTS_SUFFIXES = (
    ".safetensors",
    *PICKLE_SUFFIXES,
    ".gguf",
    ".onnx",
    ".onnx_data",
    ".h5",
    ".msgpack",
    ".ot",
    ".tflite",
)


@dataclass(frozen=True)
class Converted:
    """`left_alone` are layers, and `skipped` are files."""

    quantized: int
    left_alone: list[str]
    skipped: list[str]
    bytes_before: int
    bytes_after: int


def _is_weights(path: Path) -> bool:
    return path.name.endswith((*_WEIGHTS_SUFFIXES, ".index.json"))


def _companions(shards: Shards, destination: Path) -> tuple[list[Path], list[Path]]:
    """The files to copy, and what is left out: other weights and their folders. Hidden files are neither."""
    copied, skipped = list[Path](), list[Path]()
    for entry in sorted(shards.folder.iterdir()) if shards.folder and shards.document() else ():
        if entry.name.startswith(".") or entry in shards.metadata or entry.resolve() == destination.resolve():
            continue
        files = [entry] if entry.is_file() else [path for path in entry.rglob("[!.]*") if path.is_file()]
        if any(map(_is_weights, files)) or (entry.is_symlink() and not entry.is_file()):
            skipped += [entry] * (not entry.name.endswith(".index.json"))
        else:
            copied += [
                file for file in files if not any(part.startswith(".") for part in file.relative_to(entry).parts)
            ]
    return copied, skipped


def _write_shards(converter: Converter, entries: Iterable[Entries], folder: Path) -> None:
    shards: list[list[str]] = []
    held: Entries = {}
    size = total = 0

    def write() -> None:
        shards.append(converter.write(held, folder / f"{len(shards) + 1}.shard"))
        held.clear()

    for more in entries:
        added = sum(value.nbytes for value in more.values())
        if held and size + added > SHARD_BYTES:
            write()
            size = 0
        held |= more
        size, total = size + added, total + added
    write()
    places: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"{converter.stem}{f'-{number:05}-of-{len(shards):05}' * (len(shards) > 1)}.safetensors"
        (folder / f"{number}.shard").rename(folder / file)
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / f"{converter.stem}{INDEX_SUFFIX}").write_text(json.dumps(index, indent=2))


def convert(
    source: Path, destination: Path, plan: Plan, device: str, *, by_name: bool = False, trust_remote_code: bool = False
) -> Converted:
    """`destination` is a file if it ends in .safetensors, else a folder. It appears whole or not at all."""
    shards, is_file = Shards.at(source), destination.suffix == ".safetensors"
    copied, skipped = ([], []) if is_file else _companions(shards, destination)
    with staged(destination, is_file) as folder:
        with naming(source):
            checkpoint = open_checkpoint(shards)
        if checkpoint.weights:
            raise ValueError("the source is already quantized; open it with load_model, or convert the original")
        converter: Converter
        if names_a_model(shards) and not by_name:
            converter = for_model(shards, checkpoint, plan, trust_remote_code)
        else:
            converter = ByName(shards, plan)
        for file in copied:
            copy = folder / file.relative_to(shards.folder or "")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        with tqdm(converter.entries(device), "Converting", converter.count, unit="tensor") as entries:
            if is_file:
                save({name: value for more in entries for name, value in more.items()}, folder / destination.name)
            else:
                _write_shards(converter, entries, folder)
                converter.finish(folder)
        before, after = (
            sum(file.stat().st_size for file in files) for files in (shards.metadata, folder.glob("*.safetensors"))
        )
    names = [entry.name for entry in skipped]
    return Converted(len(converter.quantized), converter.left_alone, names, before, after)
