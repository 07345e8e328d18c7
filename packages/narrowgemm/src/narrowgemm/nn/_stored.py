"""A layer's entries in a state dict: ordinary tensors in plain layouts, which every way of saving keeps."""

import json
from typing import Any

import torch

from .._tensor.qtensor import PARTS, QTensor, unwrapped
from ._scheme import CALIBRATED, Scheme, as_scheme

SCHEME_KEY = "narrowgemm_scheme"
CALL_OPTIONS = ("activation_rounding", "fast_accum", "batch_invariant")
WEIGHT_ENTRIES = (*PARTS, "hadamard")


def stored_scheme(scheme: Scheme) -> torch.Tensor:
    """JSON in a uint8 tensor. A static scale is stored beside it, and the transforms with the weight."""
    record = {"activations": scheme.activations, "weights": scheme.weights}
    record |= {name: getattr(scheme, name) for name in (*CALL_OPTIONS, "weight_rounding") if getattr(scheme, name)}
    record |= {} if scheme.input_scale is None else {"input_scale": CALIBRATED}
    return torch.tensor(list(json.dumps(record, default=str).encode()), dtype=torch.uint8, device="cpu")


def read_scheme(stored: Any) -> Scheme:
    try:
        return as_scheme(json.loads(bytes(stored.tolist())))
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{SCHEME_KEY} is damaged, or is from a newer narrowgemm: {error}") from None


def stored_weight(name: str, q: QTensor) -> dict[str, torch.Tensor]:
    """The entry `name` itself is empty. A float model then raises for its shape, where it would skip a missing one."""
    entries = {name: torch.empty(0, dtype=torch.uint8, device=q.device)}
    entries |= {f"{name}_{part}": value for part, value in q.plain().parts.items()}
    if q.hadamard is not None or q.multiplier is not None:
        # Both are written, as 1 or empty if unused, so that the loss of either one shows.
        entries[f"{name}_hadamard"] = torch.tensor([q.hadamard or 1], dtype=torch.int32, device="cpu")
        entries.setdefault(f"{name}_multiplier", torch.empty(0, dtype=torch.float32, device="cpu"))
    return entries


def take_weight(entries: dict[str, Any], name: str, scheme: Scheme) -> QTensor | None:
    """Removes a weight from one module's `entries`: those of `stored_weight`, or a QTensor under `name`."""
    whole = unwrapped(entries.pop(name, None))
    parts = {part: entries.pop(f"{name}_{part}") for part in WEIGHT_ENTRIES if f"{name}_{part}" in entries}
    if isinstance(whole, QTensor):
        return whole
    if whole is not None and tuple(whole.shape) != (0,):
        raise ValueError(f"{name} is unquantized; load such a state dict before calling quantize_model")
    if not parts:
        return None
    if not {"data", "scale"} <= parts.keys():
        raise ValueError(f"{name}_data and {name}_scale must be loaded together")
    if ("hadamard" in parts) != ("multiplier" in parts):
        raise ValueError(f"{name}_hadamard and {name}_multiplier must be loaded together")
    if "hadamard" in parts:
        block, multiplier = int(parts["hadamard"]), parts["multiplier"]
        parts |= {"hadamard": None if block == 1 else block, "multiplier": multiplier if multiplier.numel() else None}
    return QTensor.from_parts(format=scheme.weights, **parts)
