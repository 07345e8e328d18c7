"""The quantized weights among the tensors of our own layers' state dicts."""

from collections import defaultdict
from functools import partial
from typing import Any

from .._tensor.qtensor import QTensor
from ..nn._stored import SCHEME_KEY, WEIGHT_ENTRIES, read_scheme, take_weight
from .weights import StoredWeight, Weight, check_finite

EXPERTS_WEIGHTS = ("gate_up_proj", "down_proj")

_WEIGHTS = ("weight", *EXPERTS_WEIGHTS)
_SHARED = (SCHEME_KEY, "input_scale", "input_scales")


def has_schemes(tensors: Any) -> bool:
    return any(name.endswith(SCHEME_KEY) for name in tensors)


def _read(name: str, entries: dict[str, Any]) -> Weight:
    scheme = read_scheme(entries[SCHEME_KEY]) if SCHEME_KEY in entries else None
    q = entries.get(name)
    if not isinstance(q, QTensor):
        if scheme is None:
            raise ValueError(f"its {SCHEME_KEY} is missing")
        if not {f"{name}_data", f"{name}_scale"} <= entries.keys():
            raise ValueError(f"its {name}_data or its {name}_scale is missing")
        q = take_weight(dict(entries), name, scheme)
        assert q is not None
    scales = entries.get("input_scale" if name == "weight" else "input_scales")
    count, place = (len(EXPERTS_WEIGHTS), EXPERTS_WEIGHTS.index(name)) if name in EXPERTS_WEIGHTS else (1, 0)
    if scales is not None and scales.numel() != count:
        raise ValueError(f"its input scales have shape {list(scales.shape)}; they should be [{count}]")
    return check_finite(Weight(q, scheme, None if scales is None else scales.float().flatten()[place, None]))


def take_own_weights(values: dict[str, Any]) -> dict[str, StoredWeight]:
    """Removes the QTensors and the quantized layers' entries from `values`. Biases stay."""
    found: defaultdict[str, dict[str, None]] = defaultdict(dict)  # each module's weights, under its prefix
    for key, value in values.items():
        last = key.rpartition(".")[2]
        prefix = key.removesuffix(last)
        if isinstance(value, QTensor):
            found[prefix][last] = None
        elif last == SCHEME_KEY:
            stacked = any(f"{prefix}{name}{end}" in values for name in EXPERTS_WEIGHTS for end in ("", "_data"))
            found[prefix] |= dict.fromkeys(EXPERTS_WEIGHTS if stacked else ["weight"])
        elif last.endswith("_data") and last.removesuffix("_data") in _WEIGHTS and value.element_size() == 1:
            found[prefix][last.removesuffix("_data")] = None
    weights = {}
    for prefix, names in found.items():
        shared = {key: values.pop(prefix + key) for key in _SHARED if prefix + key in values}
        for name in names:
            keys = (name, *(f"{name}_{entry}" for entry in WEIGHT_ENTRIES))
            own = {key: values.pop(prefix + key) for key in keys if prefix + key in values}
            size = sum(part.nbytes for part in own.values())
            weights[prefix + name] = StoredWeight(partial(_read, name, shared | own), size)
    return weights
