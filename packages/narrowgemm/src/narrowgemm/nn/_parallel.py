"""Tensor-parallel layers: each rank of a `torch.distributed` group keeps one shard of a `Linear`."""

import copy
from typing import Any, Self

import torch
from torch import distributed

from .._ops.quantize import quantize
from .._ops.shard import check_split, shard
from ._linear import Linear, layer_options


class _Shard(Linear):
    def __init__(self, layer: Linear, along: str, group: "distributed.ProcessGroup | None") -> None:
        if type(layer) is not Linear:
            raise TypeError(f"layer is a {type(layer).__qualname__}; use a whole narrowgemm.nn.Linear")
        rank, world_size = distributed.get_rank(group), distributed.get_world_size(group)
        weight, bias = shard(layer.weight, along, rank, world_size), layer.bias
        if along == "K" and layer.activations is not None:
            check_split("the activations", layer.activations, along, layer.in_features, world_size)
        own_bias = bias if bias is None or along == "K" else bias.chunk(world_size)[rank]
        options = layer_options(layer._scheme, layer.input_scale)
        super().__init__(weight, own_bias, **options)
        self.group, self.rank, self.world_size = group, rank, world_size
        self.to(layer._dtype).train(layer.training)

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

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        own = super().forward(x)
        if not self.gather_output:
            return own
        parts = [torch.empty_like(own) for _ in range(self.world_size)]
        distributed.all_gather(parts, own, self.group)
        return torch.cat(parts, dim=-1)


class RowParallelLinear(_Shard):
    """This rank's part of `layer` along K. It takes its own columns of the input and gives the whole output.

    Activations are quantized exactly as `layer` would. Partial sums are added in float32 and rounded once.
    """

    def __init__(self, layer: Linear, group: "distributed.ProcessGroup | None" = None) -> None:
        super().__init__(layer, "K", group)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self._multiply(x, self._shared_scale(x), None, torch.float32)
        distributed.all_reduce(y, group=self.group)
        return (y if self.bias is None else y + self.bias).to(x.dtype)

    def _shared_scale(self, x: torch.Tensor) -> torch.Tensor | None:
        """A dynamic scale that spans all of K depends on every rank's columns."""
        format = self.activations
        if self.input_scale is not None or format is None or format.block[1] is not None or x.numel() == 0:
            return self.input_scale
        maxima = torch.linalg.vector_norm(x.detach(), torch.inf, dim=-1, keepdim=True).float()
        maxima = maxima.nan_to_num(torch.inf, torch.inf)  # a collective's maximum may drop a NaN
        distributed.all_reduce(maxima, distributed.ReduceOp.MAX, self.group)
        return quantize(maxima.expand(*x.shape[:-1], 2), format, rounding=self._scheme.activation_rounding).scale
