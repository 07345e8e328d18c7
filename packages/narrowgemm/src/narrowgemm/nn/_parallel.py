"""Tensor-parallel layers: each rank of a `torch.distributed` group keeps one shard of a `Linear`."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, distributed

from .._ops.quantize import quantize
from .._ops.shard import check_split, shard
from .._tensor.qtensor import QTensor
from .._tensor.transforms import transformed
from ._linear import BaseLinear, Linear, layer_options
from ._module import autocast_type


class _Collective(torch.autograd.Function):
    """`forward` of a tensor on the way there, and `backward` of its gradient on the way back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[[Tensor], Tensor], backward: Any) -> Tensor:
        ctx.of_gradient = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.of_gradient(grad), None, None


def _through(x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]) -> Tensor:
    return _Collective.apply(x, forward, backward) if x.requires_grad else forward(x)  # type: ignore[no-untyped-call]


def _unchanged(x: Tensor) -> Tensor:
    return x.view_as(x)


class _Shard(BaseLinear):
    def __init__(self, layer: Linear, along: str, group: "distributed.ProcessGroup | None") -> None:
        if type(layer) is not Linear:
            raise TypeError(f"layer is a {type(layer).__qualname__}; use a whole narrowgemm.nn.Linear")
        rank, world_size = distributed.get_rank(group), distributed.get_world_size(group)
        weight, bias = shard(layer.weight.qtensor, along, rank, world_size), layer.bias
        if along == "K" and layer.activations is not None:
            check_split("the activations", layer.activations, along, layer.in_features, world_size)
        own_bias = bias if bias is None or along == "K" else bias.chunk(world_size)[rank]
        super().__init__(weight, own_bias, dtype=layer.weight.dtype, **layer_options(layer.scheme, layer.input_scale))
        if bias is not None:
            self.bias.requires_grad_(bias.requires_grad)
        self.group, self.rank, self.world_size = group, rank, world_size
        self.train(layer.training)

    def _sum(self, x: Tensor) -> Tensor:
        """Over the ranks. It overwrites `x`, unless autograd may need that."""
        total = x.clone(memory_format=torch.contiguous_format) if x.requires_grad else x
        distributed.all_reduce(total, group=self.group)
        return total

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A process group cannot be copied, so copies share it."""
        memo[id(self.group)] = self.group
        twin = memo[id(self)] = type(self).__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank={self.rank}, world_size={self.world_size}"


class ColumnParallelLinear(_Shard):
    """This rank's part of `layer` along N. It takes the whole input and gives its own columns, or all of them."""

    def __init__(
        self, layer: Linear, group: "distributed.ProcessGroup | None" = None, *, gather_output: bool = False
    ) -> None:
        super().__init__(layer, "N", group)
        self.gather_output = gather_output

    def forward(self, input: Tensor | QTensor) -> Tensor:
        if isinstance(input, Tensor) and input.requires_grad:
            input = _through(input, _unchanged, lambda grad: self._sum(grad.contiguous().clone()))
        own = super().forward(input)
        if not self.gather_output:
            return own
        return _through(own, self._gather, lambda grad: grad.chunk(self.world_size, -1)[self.rank])

    def _gather(self, own: Tensor) -> Tensor:
        parts = [torch.empty_like(own) for _ in range(self.world_size)]
        distributed.all_gather(parts, own, self.group)
        return torch.cat(parts, dim=-1)


class RowParallelLinear(_Shard):
    """This rank's part of `layer` along K. It takes its own columns of the input and gives the whole output.

    Activations are quantized exactly as `layer` would. Partial sums are added in float32 and rounded once.
    """

    def __init__(self, layer: Linear, group: "distributed.ProcessGroup | None" = None) -> None:
        super().__init__(layer, "K", group)

    def forward(self, input: Tensor | QTensor) -> Tensor:
        autocast = autocast_type(input.device)
        if isinstance(input, QTensor):
            a, dtype = input, autocast or self.weight.dtype
            partial = self._multiply(a, None, self.input_scale, self._options._replace(out_dtype=torch.float32))
        else:
            x = input.to(autocast or input.dtype)
            scale, options, dtype = self._shared_scale(x), self._options._replace(out_dtype=torch.float32), x.dtype
            partial = self._multiply(x, None, scale, options if scale is None else options._replace(rounding=None))
        y = _through(partial, self._sum, _unchanged)
        return (y if self.bias is None else y + self.bias).to(dtype)

    def _shared_scale(self, x: Tensor) -> Tensor | None:
        """A dynamic scale that spans all of K depends on every rank's columns."""
        format = self.activations
        if self.input_scale is not None or format is None or format.block[1] is not None or x.numel() == 0:
            return self.input_scale
        values = transformed(x.detach(), self.input_multiplier, self.hadamard)
        maxima = torch.linalg.vector_norm(values, torch.inf, dim=-1, keepdim=True).float()
        maxima = maxima.nan_to_num(torch.inf, torch.inf)  # a collective's maximum may drop a NaN
        distributed.all_reduce(maxima, distributed.ReduceOp.MAX, self.group)
        return quantize(maxima.expand(*x.shape[:-1], 2), format, rounding=self.scheme.activation_rounding).scale
