"""Running sample inputs through the float model, for smoothing factors and static scales."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowgemm_formats import Format
from narrowgemm_reference import Gate

from .._ops.quantize import quantize
from .._tensor.transforms import transformed
from ._float_experts import block_ids, gated, routed
from ._plan import refuse
from ._replace import oriented
from ._scheme import CALIBRATED, Scheme
from ._stacked import gate_of, is_stacked

Calibrate = Callable[[Any], object]

# A column that the samples barely use may still be large later, so no factor strays further than this from the median.
_WIDEST_FACTOR = 1e3


def _column_norms(rows: Tensor, order: float) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, order, dim=0, dtype=torch.float32)
    return norms


def _observed(
    model: torch.nn.Module, calibrate: Calibrate, orders: Mapping[str, float], rows_of: Callable[..., Tensor]
) -> dict[str, Tensor]:
    """For each layer in `orders`, that norm of each column of `rows_of(name, *arguments)`, over all its calls."""
    norms: dict[str, Tensor] = {}

    def observe(name: str, _: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        arguments = (*arguments, *keywords.values())
        if arguments[0].numel():
            new = _column_norms(rows_of(name, *arguments), orders[name])
            norms[name] = _column_norms(torch.stack([norms[name], new]), orders[name]) if name in norms else new

    with ExitStack() as hooks, torch.no_grad():
        for name in orders:
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(observe, name), with_kwargs=True))
        if orders:
            calibrate(model)
    faults = [f"layer {name!r}: calibrate never called it" for name in orders if name not in norms]
    faults += [f"layer {n!r}: its input held a NaN or an infinity" for n, x in norms.items() if not x.isfinite().all()]
    refuse("nothing was quantized", faults)
    return norms


def smoothing_factors(model: torch.nn.Module, schemes: Mapping[str, Scheme], calibrate: Calibrate) -> dict[str, Tensor]:
    """SmoothQuant's `|x| ** exponent / |w| ** (1 - exponent)` for each column of a weight.

    A column's size is its largest magnitude. Under a rotation it is its 2-norm, since that spreads a column over its
    block, whose rounding error then follows the block's energy.

    Layers that take the very same tensor, as q, k and v do, get the same factors, so one quantizer can feed them all.
    """
    exponents = {name: scheme.smoothing for name, scheme in schemes.items() if scheme.smoothing is not None}
    orders = {name: torch.inf if schemes[name].hadamard is None else 2.0 for name in exponents}
    takers: dict[int, tuple[weakref.ref[Tensor], str]] = {}
    leaders: dict[str, str] = {}

    def rows_of(name: str, x: Tensor) -> Tensor:
        if id(x) not in takers or takers[id(x)][0]() is not x:
            takers[id(x)] = (weakref.ref(x), name)
        leader = takers[id(x)][1]
        # A tensor that layers share in one call only, as under cross-attention, does not join them.
        alike = (exponents[leader], orders[leader]) == (exponents[name], orders[name])
        leaders[name] = leader if alike and leaders.get(name, leader) == leader else name
        return x.reshape(-1, x.shape[-1])

    inputs = _observed(model, calibrate, orders, rows_of)
    sets: dict[str, list[str]] = {}
    for name in exponents:
        sets.setdefault(leaders[name], []).append(name)
    factors: dict[str, Tensor] = {}
    for names in sets.values():
        weights = [oriented(layer, layer.weight.detach()) for layer in map(model.get_submodule, names)]  # type: ignore[operator]
        device, exponent, order = weights[0].device, exponents[names[0]], orders[names[0]]
        x = torch.stack([inputs[name].to(device) for name in names]).amax(0)
        w = _column_norms(torch.stack([_column_norms(weight, order).to(device) for weight in weights]), order)
        factor = x**exponent / w ** (1 - exponent)
        usable = (x > 0) & (w > 0)
        median = factor[usable].median() if usable.any() else factor.new_ones(())
        factor = torch.where(usable, factor / median, 1).clamp(1 / _WIDEST_FACTOR, _WIDEST_FACTOR)
        factors |= {name: factor.to(weight.device) for name, weight in zip(names, weights, strict=True)}
    return factors


def _scale_for(largest: Tensor, format: Format) -> float:
    """The tensor scale, or the global scale, that takes `largest` to the largest code."""
    q = quantize(largest.expand(1, 2), format)
    return float(q.scale if q.global_scale is None else q.global_scale)


def _expert_maxima(layer: Any, gate: Gate, hadamard: int | None, x: Tensor, ids: Tensor | None) -> Tensor:
    """The largest value that enters each of the two products."""
    x, gate_up = x.reshape(-1, x.shape[-1]), oriented(layer, layer.gate_up_proj)
    bias, inner = getattr(layer, "gate_up_proj_bias", None), [x.new_zeros(())]
    for expert, tokens, _ in routed(block_ids(x, len(gate_up)) if ids is None else ids, len(gate_up)):
        y = torch.nn.functional.linear(x[tokens], gate_up[expert], None if bias is None else bias[expert])
        inner.append(transformed(gated(y, gate)[0], None, hadamard).abs().amax())
    return torch.stack([transformed(x, None, hadamard).abs().amax(), torch.stack(inner).amax()])


def static_scales(
    model: torch.nn.Module, schemes: Mapping[str, Scheme], factors: Mapping[str, Tensor], calibrate: Calibrate
) -> dict[str, list[float]]:
    """For each layer that asks, the scale of the largest value that each of its quantizers would see."""
    wanted = {name: scheme for name, scheme in schemes.items() if scheme.input_scale == CALIBRATED}
    layers = {name: model.get_submodule(name) for name in wanted}
    gates = {name: gate_of(layer) for name, layer in layers.items() if is_stacked(layer)}

    def largest(name: str, x: Tensor, ids: Tensor | None = None, *_: Tensor) -> Tensor:
        if name in gates:
            return _expert_maxima(layers[name], gates[name], wanted[name].hadamard, x, ids)[None]
        multiplier = factors[name].reciprocal() if name in factors else None
        return transformed(x, multiplier, wanted[name].hadamard).abs().amax().view(1, 1)

    maxima = _observed(model, calibrate, dict.fromkeys(wanted, torch.inf), largest)
    return {name: [_scale_for(x, Format.of(wanted[name].activations or "")) for x in maxima[name]] for name in wanted}
