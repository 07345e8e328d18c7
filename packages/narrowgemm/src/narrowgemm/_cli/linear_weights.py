"""The linear layers' weights in safetensors files, read one at a time."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

from narrowgemm_formats import Format

from .._checkpoints.peers import named_like_embedding
from .._checkpoints.shards import Shards
from .._tensor.dtypes import FLOATS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class LinearWeight:
    name: str
    mapped: torch.Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.mapped.shape[0], self.mapped.shape[1]

    def load(self) -> torch.Tensor:
        return self.mapped.clone()


def download_default_model() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(DEFAULT_MODEL, "model.safetensors"))
    except Exception as error:  # the hub's clients raise many unrelated types
        cause = " ".join(str(error).split())
        raise OSError(f"could not download {DEFAULT_MODEL} ({cause}); name a safetensors file instead") from error


def _reason_to_skip(name: str, tensor: torch.Tensor, formats: list[Format]) -> str | None:
    shape = tensor.shape
    if len(shape) != 2 or 0 in shape:
        return "not a matrix"
    if tensor.dtype not in FLOATS or "scale" in name.rpartition(".")[2]:
        return "not bf16, fp16 or float32 weights"
    if named_like_embedding(name.lower().removesuffix(".weight")):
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
        for name, tensor in Shards.of([file], None).tensors.items():
            reason = _reason_to_skip(name, tensor, formats)
            if reason is None:
                weights.append(LinearWeight(name, tensor))
            else:
                skipped[reason] += 1
    if not weights:
        found = "; ".join(f"{count} {reason}" for reason, count in skipped.items()) or "no safetensors tensors"
        raise ValueError(f"{str(path)!r} holds no unquantized linear weights ({found})")
    return weights, skipped
