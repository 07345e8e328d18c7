"""What the user sets with `--additional-config '{"narrowgemm": {...}}'`."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from narrowgemm._checkpoints.documents import read_json
from narrowgemm.nn import Scheme
from narrowgemm.nn._plan import read_plan

DEFAULT_PLAN = {"*": Scheme("fp8_row", "fp8_row")}
ROUTERS = ("gate", "router", "shared_expert_gate")
_KERNELS = ("tuned", "any")

Quantized = TypeVar("Quantized")


class Options(NamedTuple):
    """`plan` may be given as a JSON file's path. `kernels` are those that may take a layer: "tuned" ones, or "any"."""

    plan: Mapping[str, Scheme | None] | None = None
    kernels: str = "tuned"

    @staticmethod
    def of(additional_config: Any) -> "Options":
        given = additional_config.get("narrowgemm", {}) if isinstance(additional_config, Mapping) else {}
        if not isinstance(given, Mapping) or given.keys() - set(Options._fields):
            raise ValueError(f"narrowgemm's additional config is {given!r}; use the keys 'plan' and 'kernels'")
        options = Options(**given)
        if options.kernels not in _KERNELS:
            raise ValueError(f"narrowgemm's 'kernels' is {options.kernels!r}; use 'tuned' or 'any'")
        plan = read_json(Path(given["plan"])) if isinstance(given.get("plan"), str) else options.plan
        return options if plan is None else options._replace(plan=read_plan(plan))


def first_match(plan: Mapping[str, Scheme | None], prefix: str, parts: Sequence[str]) -> list[str | None]:
    """The pattern that decides each of the `parts` that vLLM fuses into the layer `prefix`. It may name either."""
    return [
        next((pattern for pattern in plan if fnmatchcase(part, pattern) or fnmatchcase(prefix, pattern)), None)
        for part in parts
    ]


def shared(prefix: str, parts: Mapping[str, Quantized]) -> Quantized:
    """How all of a fused layer's parts are quantized."""
    if len(set(parts.values())) > 1:
        listed = "".join(f"\n  {name}: {how or 'not quantized'}" for name, how in parts.items())
        raise ValueError(f"vLLM runs {prefix} as one GEMM, so its parts must be quantized alike, but they are:{listed}")
    return next(iter(parts.values()))


def describe(scheme: Scheme) -> str:
    return f"{scheme.activations or 'float'}{' (static)' * (scheme.input_scale is not None)} x {scheme.weights}"
