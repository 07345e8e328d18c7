"""Experts in floats, one at a time: what calibration observes, and the gradients of the quantized layer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from narrowgemm_reference import Gate

from .._ops import arguments
from .._tensor.qtensor import QTensor
from ._weight import decoded

aten = torch.ops.aten


def _activated(g: Tensor, gate: Gate) -> tuple[Tensor, Tensor]:
    """The activation, and its derivative."""
    one = torch.ones_like(g)
    if gate.activation == "silu":
        return g * torch.sigmoid(gate.alpha * g), aten.silu_backward(one, gate.alpha * g)
    if gate.activation == "gelu_tanh":
        return functional.gelu(g, approximate="tanh"), aten.gelu_backward(one, g, approximate="tanh")
    return g.relu(), one * (g > 0)


def gated(y: Tensor, gate: Gate) -> tuple[Tensor, Tensor, Tensor]:
    """`[..., 2I]` to `[..., I]`, and the derivatives of that by the gate values and by the up values."""
    g, u = (y[..., columns] for columns in gate.columns(y.shape[-1]))
    limit = gate.limit or torch.inf
    (activated, slope), up = _activated(g.clamp(max=limit), gate), u.clamp(-limit, limit) + gate.beta
    return activated * up, slope * up * (g <= limit), activated * (u.abs() <= limit)


def routed(ids: Tensor, count: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert that has slots, with their tokens and their places among a token's slots."""
    for expert in ids.unique().tolist():
        if 0 <= expert < count:
            tokens, places = (ids == expert).nonzero(as_tuple=True)
            yield expert, tokens, places


def block_ids(x: Tensor, count: int) -> Tensor:
    """The ids `[rows, 1]` of an `x` that has an equal block of rows for each expert."""
    return torch.arange(count, device=x.device)[:, None].expand(count, x.shape[0] // count).reshape(-1, 1)


def _matrix(stack: QTensor, expert: int, dtype: torch.dtype) -> Tensor:
    return decoded(stack.map(lambda part: part[expert] if part.ndim == 3 else part), dtype)


_SCHEMA = (
    "(Tensor grad, Tensor x, Tensor ids, Tensor weights, Tensor?[] parts, Tensor? gate_up_bias, Tensor? down_bias, "
    f"{arguments.operand_schema('gate_up')}, {arguments.operand_schema('down')}, int? hadamard, int? down_hadamard, "
    f"{arguments.GATE_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)"
)


def _zeros(x: Tensor, weights: Tensor, biases: Sequence[Tensor | None]) -> list[Tensor]:
    shapes = [x.shape, weights.shape, *((0,) if bias is None else bias.shape for bias in biases)]
    return [x.new_zeros(shape, dtype=torch.float32) for shape in shapes]


# An op, since the loop depends on the routing and so cannot be traced.
@torch.library.custom_op("narrowgemm::moe_backward", mutates_args=(), schema=_SCHEMA)
def _moe_backward(grad, x, ids, weights, parts, gate_up_bias, down_bias, *options):  # type: ignore[no-untyped-def]
    first = replace(arguments.operand_from(parts[:4], options[:3]).plain(), hadamard=options[6])
    second = replace(arguments.operand_from(parts[4:], options[3:6]).plain(), hadamard=options[7])
    gate = arguments.gate_from(options[8:])
    assert gate is not None
    grad_x, grad_weights, grad_gate_up_bias, grad_down_bias = _zeros(x, weights, (gate_up_bias, down_bias))
    for expert, tokens, places in routed(ids, first.shape[0]):
        gate_up, down = _matrix(first, expert, x.dtype), _matrix(second, expert, x.dtype)
        y = (x[tokens] @ gate_up.T).float()
        inner, by_gate, by_up = gated(y if gate_up_bias is None else y + gate_up_bias[expert], gate)
        rows, slot_weights = grad[tokens], weights[tokens, places, None].float()
        grad_inner = (rows @ down).float()
        grad_weights[tokens, places] = (grad_inner * inner).sum(-1)
        grad_y, (gate_columns, up_columns) = torch.empty_like(y), gate.columns(y.shape[-1])
        grad_y[:, gate_columns] = slot_weights * grad_inner * by_gate
        grad_y[:, up_columns] = slot_weights * grad_inner * by_up
        grad_x.index_add_(0, tokens, (grad_y.to(x.dtype) @ gate_up).float())
        if gate_up_bias is not None:
            grad_gate_up_bias[expert] = grad_y.sum(0)
        if down_bias is not None:
            grad_weights[tokens, places] += (rows.float() * down_bias[expert]).sum(-1)
            grad_down_bias[expert] = (slot_weights * rows).sum(0)
    return grad_x, grad_weights, grad_gate_up_bias, grad_down_bias


@_moe_backward.register_fake
def _(grad, x, ids, weights, parts, gate_up_bias, down_bias, *options):  # type: ignore[no-untyped-def]
    return tuple(_zeros(x, weights, (gate_up_bias, down_bias)))


def gradients(
    grad: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    stacks: tuple[QTensor, QTensor],
    biases: tuple[Tensor | None, Tensor | None],
    gate: Gate,
) -> tuple[Tensor, ...]:
    """Of `x`, the router's weights and the two biases, in float32, as float experts with these values have them."""
    first, second = stacks
    parts = [*arguments.parts_of(first), *arguments.parts_of(second)]
    options = (*arguments.options_of(first), *arguments.options_of(second), first.hadamard, second.hadamard)
    return tuple(_moe_backward(grad, x, ids, weights, parts, *biases, *options, *arguments.gate_options(gate)))
