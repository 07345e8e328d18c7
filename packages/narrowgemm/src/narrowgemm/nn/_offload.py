"""Offloading. accelerate's reloads each parameter from a state dict that it keeps in memory or on disk."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._tensor.qtensor import QTensor
from ._parameter import QuantizedWeight
from ._storage import Storage


def offloading_hook(hook: Any) -> Any:
    """The one among a module's accelerate hooks that offloads it, if any."""
    return next((one for one in getattr(hook, "hooks", [hook]) if getattr(one, "offload", False) is True), None)


def is_offloaded(name: str, modules: Mapping[str, torch.nn.Module]) -> bool:
    """Whether a hook, its own or an ancestor's, replaces this module's tensors with copies that the hook keeps."""
    parts = name.split(".")
    for holder in {".".join(parts[:depth]) for depth in range(len(parts) + 1)}:
        hook, diffusers = (getattr(modules[holder], key, None) for key in ("_hf_hook", "_diffusers_hook"))
        if (hook := offloading_hook(hook)) and (holder == name or hook.place_submodules):
            return True
        if diffusers is not None and diffusers.get_hook("group_offloading") is not None:
            return True
    return False


class OffloadedWeights(Mapping[str, torch.Tensor]):
    """One module's offloaded state dict, in which each quantized weight is whole again."""

    def __init__(self, entries: Mapping[str, torch.Tensor], blanks: Mapping[str, Storage]) -> None:
        self.entries: Mapping[str, torch.Tensor] = entries
        self.blanks = blanks

    def __getitem__(self, name: str) -> torch.Tensor:
        blank = self.blanks.get(name)
        # A hook that was given no state dict makes a dict of the parameters themselves.
        if blank is None or (isinstance(self.entries, dict) and f"{name}_data" not in self.entries):
            return self.entries[name]
        parts = {part: self.entries[f"{name}_{part}"] for part in blank.qtensor.parts}
        q = QTensor.from_parts(format=blank.qtensor.format, hadamard=blank.qtensor.hadamard, **parts)  # type: ignore[arg-type]
        return QuantizedWeight.around(Storage.of(blank.recipe.prepared(q, blank.dtype), blank.recipe, blank.dtype))

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getattr__(self, name: str) -> Any:
        """peft reads a `PrefixedDataset`'s own attributes."""
        if name == "entries":
            raise AttributeError(name)
        return getattr(self.entries, name)
