"""The linear layers' weights in safetensors files, read one at a time."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from narrowgemm_formats import Format

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FLOATS = ("BF16", "F16", "F32")
_EMBEDDING = re.compile(r"embed_tokens|embeddings?\.weight$|(^|\.)(wte|wpe|embed)\.", re.IGNORECASE)


@dataclass(frozen=True)
class LinearWeight:
    file: Path
    name: str
    shape: tuple[int, int]

    def load(self) -> torch.Tensor:
        with safe_open(self.file, "pt") as tensors:
            weight: torch.Tensor = tensors.get_tensor(self.name)
        return weight


def download_default_model() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(DEFAULT_MODEL, "model.safetensors"))
    except Exception as error:  # the hub's clients raise many unrelated types
        cause = " ".join(str(error).split())
        raise OSError(f"could not download {DEFAULT_MODEL} ({cause}); name a safetensors file instead") from error


def _headers(file: Path) -> list[tuple[str, str, list[int]]]:
    try:
        with safe_open(file, "pt") as tensors:
            slices = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118
            return [(name, part.get_dtype(), part.get_shape()) for name, part in slices.items()]
    except SafetensorError as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{str(file)!r} is truncated or is not a safetensors file ({cause})") from error


def _reason_to_skip(name: str, dtype: str, shape: list[int], formats: list[Format]) -> str | None:
    if len(shape) != 2 or 0 in shape:
        return "not a matrix"
    if dtype not in _FLOATS or "scale" in name.rpartition(".")[2]:
        return "not bf16, fp16 or float32 weights"
    if _EMBEDDING.search(name):
        return "an embedding"
    if any(shape[1] % format.per_byte for format in formats):
        return "an odd K, which 4-bit data cannot have"
    return None


def find_linear_weights(path: Path, formats: list[Format]) -> tuple[list[LinearWeight], Counter[str]]:
    """The weights in a file, or in a folder's safetensors files, and how many tensors were skipped and why."""
    if not path.exists():
        raise FileNotFoundError(f"{str(path)!r} does not exist; name a safetensors file or a folder of them")
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    weights, skipped = [], Counter[str]()
    for file in files:
        for name, dtype, shape in _headers(file):
            reason = _reason_to_skip(name, dtype, shape, formats)
            if reason is None:
                weights.append(LinearWeight(file, name, (shape[0], shape[1])))
            else:
                skipped[reason] += 1
    if not weights:
        found = "; ".join(f"{count} {reason}" for reason, count in skipped.items()) or "no safetensors tensors"
        raise ValueError(f"{str(path)!r} holds no unquantized linear weights ({found})")
    return weights, skipped
