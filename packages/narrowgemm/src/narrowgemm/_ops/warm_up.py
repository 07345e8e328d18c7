"""`warm_up`: the calls that a model, a weight or a layer's experts will make, at any number of tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from narrowgemm_formats import Format

from .._tensor.dtypes import FLOATS, either
from .._tensor.experts import Experts
from .._tensor.qtensor import QTensor, unwrapped
from ..nn import Experts as ExpertsLayer
from ..nn import RowParallelLinear
from ..nn._linear import BaseLinear
from . import arguments
from .gemm import gemm_call
from .library import Call
from .linear import LinearCall, LinearOptions, ResidualNorm, linear
from .moe import moe, moe_call
from .precompile import Work, compile_for
from .quantize import QuantizeCall

_Allocate = Callable[..., torch.Tensor]


class LayerWork(NamedTuple):
    """`linear` on contiguous tokens of `dtype`.

    With `shared_scale`, each call's scale is found beforehand from the tokens' maxima, as the shards along K find it.
    If it is `normed`, it has a `ResidualNorm`.
    """

    w: QTensor
    bias: torch.Tensor | None
    input_scale: torch.Tensor | None
    multiplier: torch.Tensor | None
    options: LinearOptions
    dtype: torch.dtype
    shared_scale: bool = False
    normed: bool = False

    @property
    def device(self) -> torch.device:
        return self.w.device

    def _scaling(self, tokens: int, allocate: _Allocate) -> list[QuantizeCall]:
        if not self.shared_scale or (format := self.options.activations) is None:
            return []
        maxima = allocate(tokens, 1, dtype=torch.float32, device=self.device)
        return [QuantizeCall(maxima.expand(tokens, 2), format, format.scale_rule(self.options.rounding))]

    def _call(self, tokens: int, allocate: _Allocate, scales: Sequence[torch.Tensor]) -> LinearCall:
        k, make = self.w.shape[-1], partial(allocate, dtype=self.dtype, device=self.device)
        x, norm = make(tokens, k), ResidualNorm(make(k), make(tokens, k), 1.0) if self.normed else None
        scale = next(iter(scales), self.input_scale)
        return LinearCall(x, self.w, self.bias, scale, self.multiplier, self.options, norm)

    def calls(self, tokens: int) -> Sequence[Call]:
        scaling = self._scaling(tokens, torch.empty)
        call = self._call(tokens, torch.empty, [each.unwritten(self.device).scale for each in scaling])
        if self.options.activations is None:  # torch applies the transforms
            call = call._replace(multiplier=None, options=self.options._replace(hadamard=None))
        return [*scaling, call]

    def run(self, tokens: int) -> None:
        scales = [each.quantized(each.run()).scale for each in self._scaling(tokens, torch.zeros)]
        linear(*self._call(tokens, torch.zeros, scales))


class GemmWork(NamedTuple):
    """`gemm`, after `quantize` if `activations` is a format."""

    w: QTensor
    activations: Format | torch.dtype
    dtype: torch.dtype
    options: Mapping[str, Any]

    @property
    def device(self) -> torch.device:
        return self.w.device

    def _input(self, tokens: int, allocate: _Allocate) -> QuantizeCall | torch.Tensor:
        w, format = self.w, self.activations
        shape = (*(() if self.options.get("offsets") is not None else w.shape[:-2]), tokens, w.shape[-1])
        if not isinstance(format, Format):
            return allocate(shape, dtype=format, device=w.device)
        x = allocate(shape, dtype=self.dtype, device=w.device)
        return QuantizeCall(
            *(x, format, format.scale_rule(None)),
            global_scale=x.new_ones(1, dtype=torch.float32) if format.global_scale else None,
            multiplier=w.multiplier,
            hadamard=w.hadamard,
        )

    def calls(self, tokens: int) -> Sequence[Call]:
        first = self._input(tokens, torch.empty)
        if isinstance(first, torch.Tensor):
            return [gemm_call(first, self.w, **self.options)]
        return [first, gemm_call(first.unwritten(self.device), self.w, **self.options)]

    def run(self, tokens: int) -> None:
        first = self._input(tokens, torch.zeros)
        a = first if isinstance(first, torch.Tensor) else first.quantized(first.run())
        gemm_call(a, self.w, **self.options).run()


class MoeWork(NamedTuple):
    """`moe`, with the types of its `x`, `ids` and `weights`."""

    experts: Experts
    top_k: int
    dtype: torch.dtype
    id_dtype: torch.dtype
    weight_dtype: torch.dtype
    options: Mapping[str, Any]

    @property
    def device(self) -> torch.device:
        return self.experts.device

    def _arguments(self, tokens: int, allocate: _Allocate) -> tuple[torch.Tensor, Experts, torch.Tensor, torch.Tensor]:
        def rows(columns: int, dtype: torch.dtype) -> torch.Tensor:
            return allocate(tokens, columns, dtype=dtype, device=self.device)

        x = rows(self.experts.down.shape[1], self.dtype)
        return x, self.experts, rows(self.top_k, self.id_dtype), rows(self.top_k, self.weight_dtype)

    def calls(self, tokens: int) -> Sequence[Call]:
        return [moe_call(*self._arguments(tokens, torch.empty), **self.options)]

    def run(self, tokens: int) -> None:
        moe(*self._arguments(tokens, torch.zeros), **self.options)


def _of_experts(
    experts: Experts, top_k: object, dtype: torch.dtype, id_dtype: torch.dtype = torch.int64, **options: Any
) -> list[Work]:
    """Routers give their weights in float32 or in the tokens' type."""
    if type(top_k) is not int or top_k < 1:
        raise ValueError(f"top_k is {top_k!r}; for experts, give the number that each token is routed to")
    dtype = experts.activations if isinstance(experts.activations, torch.dtype) else dtype
    return [MoeWork(experts, top_k, dtype, id_dtype, weights, options) for weights in {dtype, torch.float32}]


def _of_model(model: torch.nn.Module, dtype: torch.dtype | None, top_k: int | None) -> Iterator[Work]:
    for layer in model.modules():
        top_k = top_k or getattr(getattr(layer, "config", None), "num_experts_per_tok", None)
        if isinstance(layer, BaseLinear):
            tensors, format = (layer.bias, layer.input_scale, layer.input_multiplier), layer.activations
            work = LayerWork(layer.weight.qtensor, *tensors, layer._options, dtype or layer.weight.dtype)
            if isinstance(layer, RowParallelLinear):  # its partial sums are float32, and the bias follows them
                shared = layer.input_scale is None and format is not None and format.block[1] is None
                options = work.options._replace(out_dtype=torch.float32)
                work = work._replace(bias=None, options=options, shared_scale=shared)
            yield work
        elif isinstance(layer, ExpertsLayer):
            modes: dict[str, Any] = {
                "fast_accum": layer.scheme.fast_accum,
                "batch_invariant": layer.scheme.batch_invariant,
            }
            yield from _of_experts(layer.prepared, top_k, dtype or layer.down_proj.dtype, **modes)


def warm_up(
    w: torch.nn.Module | Experts | QTensor | torch.Tensor,
    *,
    activations: Format | str | torch.dtype | None = None,
    dtype: torch.dtype | None = None,
    max_tokens: int = 8192,
    top_k: int | None = None,
    progress: bool = True,
    **options: Any,
) -> None:
    """Compile, on every core, each kernel that contiguous inputs of 1 to `max_tokens` rows of `dtype` can need.

    `w` is a model or a layer, whose `dtype` defaults to its own; or else it defaults to bf16, and `w` is
    - a weight, for `gemm(a, w, **options)` and for quantizing `a` if `activations` is a format; or
    - experts, for `moe(..., **options)` with `top_k` slots a token, and ids of `id_dtype=torch.int64`.

    A model's `top_k` defaults to its config's.
    """
    if type(max_tokens) is not int or max_tokens < 1:
        raise ValueError(f"max_tokens is {max_tokens!r}; use a positive integer")
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype!r}; use {either(FLOATS)}")
    subject = unwrapped(w)
    if not isinstance(subject, QTensor | Experts | torch.nn.Module):
        raise TypeError(f"w is a {type(w).__name__}; use a quantized model, experts or a QTensor")
    if isinstance(subject, QTensor):
        if activations is None:
            raise TypeError("a weight needs activations=, a format or a float dtype")
        work: list[Work] = [
            GemmWork(subject, arguments.checked_activations(activations), dtype or torch.bfloat16, options)
        ]
    elif activations is not None or (options and isinstance(subject, torch.nn.Module)):
        given = "activations" if activations is not None else next(iter(options))
        raise TypeError(f"{given} was given, but a {type(w).__name__} has its own; leave it out")
    elif isinstance(subject, Experts):
        work = _of_experts(subject, top_k, dtype or torch.bfloat16, **options)
    elif not (work := list(_of_model(subject, dtype, top_k))):
        raise ValueError("the model has no quantized layer; call quantize_model first")
    compile_for(work, max_tokens, progress=progress)
