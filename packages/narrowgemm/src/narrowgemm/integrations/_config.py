"""The `quantization_config` of both libraries, and its form in config.json."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import fields
from enum import StrEnum
from functools import wraps
from typing import Any

from .._checkpoints.checkpoint import METHOD
from ..nn import Scheme
from ..nn._module import QuantizedModule
from ..nn._plan import Plan, read_plan
from ..nn._stored import stored_scheme

Groups = list[dict[str, Any]]


class Method(StrEnum):
    """diffusers needs an enum."""

    NARROWGEMM = METHOD


def _record(scheme: Scheme) -> dict[str, Any]:
    given = {
        field.name: getattr(scheme, field.name)
        for field in fields(scheme)
        if getattr(scheme, field.name) != field.default
    }
    return given | {name: given[name] and str(given[name]) for name in ("activations", "weights")}


def description(layer: QuantizedModule) -> str:
    """What an engine must know to make room for this layer, before it reads any tensor, as JSON."""
    q = getattr(layer, layer.weight_names[0]).qtensor
    transforms = {"hadamard": q.hadamard, "multiplier": q.multiplier is not None}
    scheme = json.loads(bytes(stored_scheme(layer.scheme).tolist()))
    return json.dumps({"scheme": scheme} | {name: value for name, value in transforms.items() if value})


def groups_of(descriptions: Mapping[str, str]) -> Groups:
    """From each layer's stored name and its `description`. A layer inside an adapter is listed as it will be merged."""
    names = defaultdict(list)
    for name, described in descriptions.items():
        names[described].append(name.removesuffix(".base_layer"))
    return [json.loads(described) | {"layers": layers} for described, layers in names.items()]


def describe_on_saving(base: Any, describe: Callable[..., None]) -> None:
    """Makes `base.save_pretrained` call `describe(model, **keywords)` first, with the keywords that it was given.

    No earlier moment would do: layers may have been quantized through a submodule, which does not know its parent.
    """
    save = base.save_pretrained

    @wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        describe(self, **kwargs)
        return save(self, *args, **kwargs)

    base.save_pretrained = save_pretrained


class Config:
    """`plan` is that of `quantize_model`, for a float checkpoint. Without one, the checkpoint must be quantized.

    `groups` lists the layers of a model that is quantized already. `unused` names the tensors that `convert` kept
    although the config's class has no place for them, such as another task's head.
    """

    def __init__(
        self,
        plan: Plan | None = None,
        *,
        groups: Groups | None = None,
        unused: list[str] | None = None,
        quant_method: str = METHOD,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise ValueError(f"NarrowgemmConfig has no option {min(unknown)!r}; give a plan, or upgrade narrowgemm")
        if isinstance(plan, list) and plan and all(isinstance(entry, list) and len(entry) == 2 for entry in plan):
            plan = dict(plan)  # as `to_dict` writes it
        self.quant_method = Method.NARROWGEMM
        self.plan = None if plan is None else read_plan(plan)
        self.groups, self.unused = groups, unused

    def to_dict(self) -> dict[str, Any]:
        """A plan becomes a list, since its order matters and config.json is written with sorted keys."""
        plan = self.plan and [[pattern, scheme and _record(scheme)] for pattern, scheme in self.plan.items()]
        entries = {"quant_method": METHOD, "plan": plan, "groups": self.groups, "unused": self.unused}
        return json.loads(json.dumps({name: value for name, value in entries.items() if value is not None}))  # type: ignore[no-any-return]

    to_diff_dict = to_dict

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.to_dict() == other.to_dict()
