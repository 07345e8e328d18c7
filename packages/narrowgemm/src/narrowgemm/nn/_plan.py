"""Plans: glob patterns on layer names, each with a scheme. The first match wins."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

import torch

from narrowgemm_formats import Format

from .._ops.gemm import INT8_K_LIMIT
from .._tensor.dtypes import FLOATS, either
from ._scheme import Scheme, as_scheme

Plan = Mapping[str, Scheme | Sequence[Format | str | None] | Mapping[str, Any] | None]

_MOST_LISTED = 12


def refuse(what: str, faults: Sequence[str]) -> None:
    """Raise one error for all of `faults`, if there are any."""
    if faults:
        more = [f"and {len(faults) - _MOST_LISTED} more"] * (len(faults) > _MOST_LISTED)
        raise ValueError("\n  ".join([f"{what}:", *faults[:_MOST_LISTED], *more]))


def read_plan(plan: Plan) -> dict[str, Scheme | None]:
    if not isinstance(plan, Mapping):
        raise TypeError(f"plan is a {type(plan).__name__}; use a mapping such as {{'*': ('fp8_row', 'mxfp4')}}")
    if not plan:
        raise ValueError("plan is empty; use a mapping such as {'*': ('fp8_row', 'mxfp4')}")
    schemes = {}
    for pattern, entry in plan.items():
        if not isinstance(pattern, str):
            raise TypeError(f"plan has the key {pattern!r}; use glob patterns on module names")
        try:
            schemes[pattern] = None if entry is None else as_scheme(entry)
        except (TypeError, ValueError) as error:
            raise type(error)(f"plan entry {pattern!r}: {error}") from None
    return schemes


def _unmatched(pattern: str, layers: Collection[str], others: Mapping[str, str]) -> str:
    fault = f"pattern {pattern!r} matches no linear layer"
    if any(fnmatchcase(name, f"*{pattern}*") for name in layers):
        wider = next(
            w for w in (f"*{pattern}", f"{pattern}*", f"*{pattern}*") if any(fnmatchcase(n, w) for n in layers)
        )
        return f"{fault}; a pattern must match the whole name, as {wider!r} does"
    other = next((name for name in others if fnmatchcase(name, pattern)), None)
    if other is not None:
        return f"{fault}; it matches {other!r}, which is {others[other]}"
    nearest = get_close_matches(pattern, layers, 1, cutoff=0)
    return f"{fault}; the nearest name is {nearest[0]!r}" if nearest else f"{fault}; there are none"


def match_plan(
    schemes: Mapping[str, Scheme | None],
    layers: Collection[str],
    others: Mapping[str, str],
    spared: Collection[str] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
) -> tuple[dict[str, Scheme | None], list[str], list[str]]:
    """Each layer's scheme, a message for each pattern that matches nothing, and one for each that is overruled.

    `others` describes the names that are not linear layers, for those messages. A `spared` module, such as a router,
    is quantized only by a pattern that ends with its own name. A layer also answers to its `aliases`.
    """
    names = {name: {name, *(aliases or {}).get(name, ())} for name in layers}
    chosen: dict[str, Scheme | None] = {}
    unmatched, overruled = [], []
    for pattern, scheme in schemes.items():
        matched = [name for name in layers if any(fnmatchcase(alias, pattern) for alias in names[name])]
        if scheme is not None:
            matched = [name for name in matched if name not in spared or pattern.endswith(name.rpartition(".")[2])]
        if not matched:
            if scheme is not None or not any(fnmatchcase(name, pattern) for name in spared):
                unmatched.append(_unmatched(pattern, [name for name in layers if name not in spared], others))
        elif pattern != "*" and all(chosen.get(name, scheme) != scheme for name in matched):
            overruled.append(f"pattern {pattern!r} has no effect, since the first match wins; move it earlier")
        chosen = dict.fromkeys(matched, scheme) | chosen
    return {name: chosen.get(name) for name in layers}, unmatched, overruled


def shape_fault(scheme: Scheme, shape: Sequence[int], dtype: torch.dtype | str) -> str | None:
    """Why a weight of this shape and type cannot follow `scheme`, if so."""
    formats = [Format.of(format) for format in (scheme.activations, scheme.weights) if format is not None]
    if dtype not in FLOATS:
        return f"its weight is {dtype}; use {either(FLOATS)}"
    for format in formats:
        if shape[-1] % format.per_byte:
            return f"its K is {shape[-1]}, and {format} needs an even K"
    if scheme.hadamard is not None and shape[-1] % scheme.hadamard:
        return f"its K is {shape[-1]}, which hadamard={scheme.hadamard} does not divide"
    if [format.element for format in formats] == ["int8", "int8"] and shape[-1] >= INT8_K_LIMIT:
        return f"its K is {shape[-1]}, and int8 pairs need K below {INT8_K_LIMIT}"
    return None
