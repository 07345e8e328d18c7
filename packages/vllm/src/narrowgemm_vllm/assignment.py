"""Which layers we take from vLLM, decided as it builds each one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from narrowgemm import Format, Gate
from narrowgemm._dispatch.select import offers
from narrowgemm._dispatch.settings import current_settings
from narrowgemm.backend import Epilogue, GemmProblem, Operand, TileScheduler, View, dense_operand
from narrowgemm.backend.records import TUNED_RANK, AnyKernel
from narrowgemm.nn import Scheme

from . import startup, vllm_internals
from .methods import NarrowgemmExperts, NarrowgemmLinear, Source
from .options import DEFAULT_PLAN, ROUTERS, Options, describe, first_match, shared
from .rows import served_format
from .sources import Floats, Foreign
from .stored import Stored

_TYPICAL_M = 256


class _LeftToVllmError(Exception):
    """Its text is the reason, for the log."""


class _Product(NamedTuple):
    """One GEMM of a layer on this rank. `widths` are its fused parts' rows; `experts` is 0 for a linear layer."""

    widths: Sequence[int]
    k: int
    all_rows: bool
    all_columns: bool
    experts: int = 0
    gate: Gate | None = None


def _products(layer: Any, source: Source) -> list[_Product]:
    if not vllm_internals.is_experts(layer):
        widths, k = layer.output_partition_sizes, getattr(layer, "input_size_per_partition", layer.input_size)
        return [_Product(widths, k, sum(widths) == layer.output_size, k == layer.input_size)]
    if reason := vllm_internals.experts_fault(layer, source.method if isinstance(source, Foreign) else None):
        raise _LeftToVllmError(reason)
    count, hidden, inner = vllm_internals.expert_sizes(layer, isinstance(source, Foreign))
    whole = vllm_internals.expert_share(layer).ranks == 1
    return [
        _Product([inner, inner], hidden, False, True, count, vllm_internals.gate_of(layer)),
        _Product([hidden], inner, True, whole, count),
    ]


def _served_format(source: Source, products: Sequence[_Product]) -> Format:
    given = Format.of(source.scheme.weights)
    formats = [served_format(given, product.widths, product.all_rows) for product in products]
    format = next((each for each in formats if each != given), given)
    if isinstance(source, Foreign) and format != given and not given.per_tensor:
        raise _LeftToVllmError(f"its parts do not start on the blocks of {given}")
    if isinstance(source, Foreign) and source.packing and any(n % 8 for each in products for n in each.widths):
        raise _LeftToVllmError("its rows do not fill whole words")
    for product in products:
        cut_group = 1 if product.all_columns or isinstance(source, Floats) else format.block[1] or 1
        for unit in (format.per_byte, source.hadamard or 1, cut_group):
            if product.k % unit:
                raise _LeftToVllmError(f"its K on each rank is {product.k}, which splits a group of {unit}")
    return format


def _kernel(layer: Any, scheme: Scheme, format: Format, product: _Product, least_rank: int) -> AnyKernel:
    n, k, batch, dtype = sum(product.widths), product.k, product.experts or 1, layer.params_dtype
    rows, settings = (1, _TYPICAL_M, k), current_settings()
    offsets, gather = View.dense(torch.int32, (batch,), ()), View.dense(torch.int32, (_TYPICAL_M,), ())
    problem = GemmProblem(
        settings.target_for(vllm_internals.device()),
        *(batch, _TYPICAL_M, n, k),
        a=dense_operand(Format.of(scheme.activations), rows)
        if scheme.activations
        else Operand(View.dense(dtype, rows)),
        w=dense_operand(format, (batch, n, k)),
        out=View.dense(dtype, (1, _TYPICAL_M, n // 2 if product.gate else n)),
        epilogue=Epilogue(gate=product.gate),
        scheduler=TileScheduler(offsets=offsets, gather=gather if product.gate else None)
        if product.experts
        else TileScheduler(),
        batch_invariant=scheme.batch_invariant,
    )
    best = next((offer.kernel for offer in offers(problem, settings, by_rank=True) if offer.reason is None), None)
    if best is None or best.rank < least_rank:
        kind = "tuned kernel" if least_rank == TUNED_RANK else "kernel"
        raise _LeftToVllmError(f"no {kind} for {describe(scheme)} of N={n} and K={k} on {problem.target}")
    return best


def _may_gate(layer: Any, scheme: Scheme, format: Format, product: _Product, kernel: AnyKernel) -> bool:
    """Not at the price of a slower kernel. An adapter's output would have to be added before the gate."""
    if len(product.widths) != 2 or len(set(product.widths)) != 1 or vllm_internals.has_lora():
        return False
    try:
        return _kernel(layer, scheme, format, product._replace(gate=Gate("silu")), kernel.rank) is kernel
    except _LeftToVllmError:
        return False


def _our_method(layer: Any, source: Source, options: Options) -> NarrowgemmLinear | NarrowgemmExperts:
    if reason := vllm_internals.linear_fault(layer) or vllm_internals.offloading_fault():
        raise _LeftToVllmError(reason)
    if vllm_internals.batch_invariant():
        source = replace(source, scheme=replace(source.scheme, batch_invariant=True))
    products = _products(layer, source)
    format = _served_format(source, products)
    only_tuned = options.kernels == "tuned" and not isinstance(source, Stored)
    least_rank = TUNED_RANK if only_tuned else -TUNED_RANK
    kernels = [_kernel(layer, source.scheme, format, product, least_rank) for product in products]
    if gate := products[0].gate:
        return NarrowgemmExperts(layer, source, format, gate)
    return NarrowgemmLinear(source, format, _may_gate(layer, source.scheme, format, products[0], kernels[0]))


def _parts(config: Any, prefix: str) -> list[str]:
    """The checkpoint's layers that vLLM fuses into this one."""
    parent, dot, name = prefix.rpartition(".")
    return [parent + dot + part for part in config.packed_modules_mapping.get(name, [name])]


def _planned(config: Any, prefix: str, plan: Any, unmatched: Scheme | None) -> Scheme | None:
    parts = _parts(config, prefix)
    patterns = first_match(plan, prefix, parts)
    schemes = [unmatched if pattern is None else plan[pattern] for pattern in patterns]
    return shared(prefix, dict(zip(parts, schemes, strict=True)))


def _float_source(config: Any, prefix: str, options: Options) -> Floats:
    if prefix.rpartition(".")[2] in ROUTERS:
        raise _LeftToVllmError("it is a router")
    scheme = _planned(config, prefix, options.plan or DEFAULT_PLAN, None)
    if scheme is None:
        raise _LeftToVllmError("the plan leaves it out")
    if scheme.needs_calibration:
        raise ValueError(
            f"the plan's scheme for {prefix} needs calibration, which vLLM cannot do as it loads; "
            "run quantize_model and save_pretrained first"
        )
    return Floats(scheme)


def _stored_source(config: Any, layer: Any, prefix: str, options: Options) -> Stored:
    if options.plan is not None:
        raise ValueError("a plan was given, but narrowgemm has quantized this checkpoint already; leave it out")
    names, layers = config.stored.stored_names, config.stored.layers
    parts = [prefix] if prefix in names else _parts(config, prefix)
    source: Stored | None = shared(prefix, {part: layers.get(names.get(part)) for part in parts})
    if source is None:
        config.stored.float_stacks |= vllm_internals.stack_names(layer) if vllm_internals.is_experts(layer) else {}
        raise _LeftToVllmError("it is stored in floats")
    if reason := vllm_internals.linear_fault(layer):
        config.stored.dequantized |= {names[part] for part in parts}
        raise _LeftToVllmError(f"{reason}, which is dequantized")
    config.stored.claims |= {names[part]: layer for part in parts}
    return replace(source, dummies=vllm_internals.engine_config().loads_dummies)


def method_for(config: Any, layer: Any, prefix: str) -> Any:
    """For a float checkpoint or one of ours."""
    if not vllm_internals.is_quantizable(layer):
        return None
    options, source = Options.of(vllm_internals.engine_config().additional_config), None
    names = [prefix, *_parts(config, prefix)]
    try:
        source = (
            _stored_source(config, layer, prefix, options) if config.stored else _float_source(config, prefix, options)
        )
        method = _our_method(layer, source, options)
    except _LeftToVllmError as reason:
        if isinstance(source, Stored):
            raise ValueError(f"narrowgemm cannot serve {prefix}: {reason}") from None
        startup.note(layer, names, str(reason), config.stored)
        return vllm_internals.float_method(layer)
    startup.note(layer, names, method, config.stored)
    return method


def _with_plan(config: Any, prefix: str, source: Foreign, options: Options) -> Foreign:
    """A plan can leave a quantized layer to vLLM, or give it other activations."""
    own = source.scheme
    scheme = own if options.plan is None else _planned(config, prefix, options.plan, own)
    if scheme is None:
        raise _LeftToVllmError("the plan leaves it out")
    if scheme.weights != own.weights or scheme.hadamard or scheme.smoothing is not None or scheme.weight_rounding:
        raise ValueError(f"the plan would change the weight of {prefix}, which is stored as {own.weights}; keep that")
    if scheme.input_scale is not None and (scheme.input_scale, scheme.activations) != (
        own.input_scale,
        own.activations,
    ):
        raise ValueError(f"the plan gives {prefix} a static scale that its checkpoint lacks; use a dynamic format")
    return replace(source, scheme=scheme)


def _foreign_method(config: Any, layer: Any, prefix: str) -> Any:
    vllms_method = partial(type(config).get_quant_method, config, layer, prefix)
    if not vllm_internals.is_quantizable(layer):
        return vllms_method()
    options, names = Options.of(vllm_internals.engine_config().additional_config), [prefix, *_parts(config, prefix)]
    try:
        source = vllm_internals.foreign_source(config, layer, prefix, vllms_method)
        if isinstance(source, str):
            raise _LeftToVllmError(source)
        method = _our_method(layer, _with_plan(config, prefix, source, options), options)
    except _LeftToVllmError as reason:
        if vllm_internals.is_experts(layer) and vllm_internals.rotation_of_experts(config, layer, prefix):
            raise ValueError(f"vLLM would not rotate {prefix}, and narrowgemm cannot serve it: {reason}") from None
        startup.note(layer, names, str(reason))
        return vllms_method()
    startup.note(layer, names, method)
    return method


def with_our_methods(checkpoint: dict[str, Any]) -> Any:
    """vLLM's config for another quantizer's checkpoint. It keeps its class, which vLLM's models look at."""
    config = vllm_internals.own_config(checkpoint)
    config.get_quant_method = partial(_foreign_method, config)
    return config
