"""transformers' stacked experts: finding them and their routers, and learning their gate by running them."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from narrowgemm_reference import Gate

from ._experts import Experts
from ._float_experts import gated

_BIASES = ("gate_up_proj_bias", "down_proj_bias")
_FAR = 6e4  # a limit beyond this is none
_NEAR = 0.25  # within any limit
_INNER = 2  # the fewest columns that tell interleaved rows from concatenated ones


def is_stacked(module: torch.nn.Module) -> bool:
    held = module._parameters
    first, second = held.get("gate_up_proj", held.get("up_proj")), held.get("down_proj")
    return "gate_proj" not in held and first is not None and second is not None and first.ndim == second.ndim == 3


def is_transposed(module: Any) -> bool:
    """Whether its matrices are `[K, N]`, as gpt-oss's and Llama-4's are."""
    if "gate_up_proj" not in module._parameters:
        return bool(getattr(module, "is_transposed", False))
    return bool(module.gate_up_proj.shape[2] == 2 * module.down_proj.shape[1])


def routers(modules: Mapping[str, torch.nn.Module]) -> set[str]:
    """The modules in any `router`, or in a `gate` or `shared_expert_gate` that sits beside `experts`."""
    blocks = [name.removesuffix("experts") for name in modules if name.rpartition(".")[2] == "experts"]
    roots = [block + name for block in blocks for name in ("gate", "shared_expert_gate") if block + name in modules]
    roots += [name for name in modules if name.rpartition(".")[2] == "router"]
    return {name for root in roots for name, _ in modules[root].named_modules(prefix=root)}


def _expert(module: Any, gate_up: Tensor, down: Tensor, biases: tuple[Tensor, Tensor]) -> Callable[..., Tensor]:
    """The module's own forward, with one small expert in place of its weights."""
    probe, forward = copy.copy(module), inspect.unwrap(type(module).forward)
    stacks = [matrix[None].mT if is_transposed(module) else matrix[None] for matrix in (gate_up, down)]
    probe._parameters = dict(zip(Experts.weight_names, stacks, strict=True))
    for name, bias in zip(_BIASES, biases, strict=True):
        probe._parameters |= {} if getattr(module, name, None) is None else {name: bias[None]}
    probe.training = False
    if len(inspect.signature(forward).parameters) == 2:  # Llama-4's, whose caller does the routing
        return lambda x, weights: forward(probe, x) * weights
    return lambda x, weights: forward(probe, x, torch.zeros(len(x), 1, dtype=torch.int64), weights)


def _candidates(module: Any, hidden: int) -> Iterator[Gate]:
    """Gates whose numbers fit the module at three points."""
    zeros = (torch.zeros(2 * _INNER), torch.zeros(hidden))
    expert = _expert(module, torch.eye(2 * _INNER, hidden), torch.eye(hidden, _INNER), zeros)
    for interleaved in (False, True):
        x = torch.zeros(3, hidden)
        x[:, 0], x[:, 1 if interleaved else _INNER] = _NEAR, torch.tensor([0, _NEAR, 2 * _FAR])
        at_zero, at_near, at_far = expert(x, torch.ones(3, 1))[:, 0].tolist()
        activated = (at_near - at_zero) / _NEAR
        if not 0 < activated <= _NEAR * 1.001:
            continue
        beta, limit = round(at_zero / activated, 4), float(f"{(at_far - at_zero) / activated:.5g}")
        shared: dict[str, Any] = {"beta": beta, "limit": limit if 0 < limit < _FAR else None}
        yield from (Gate(name, interleaved=interleaved, **shared) for name in ("silu", "gelu_tanh", "relu"))
        if _NEAR / 2 < activated < _NEAR:
            alpha = round(math.log(activated / (_NEAR - activated)) / _NEAR, 4)
            yield Gate("silu", alpha=alpha or 1, interleaved=interleaved, **shared)


def _matches(module: Any, hidden: int, gate: Gate) -> bool:
    """Whether the whole forward is that of `Experts` with this gate, for values from tiny to far past any limit."""
    random = torch.Generator().manual_seed(0)
    gate_up, down = torch.eye(2 * _INNER, hidden), torch.randn(hidden, _INNER, generator=random)
    first, second = (
        torch.randn(size, generator=random) * (getattr(module, name, None) is not None)
        for name, size in zip(_BIASES, (2 * _INNER, hidden), strict=True)
    )
    x = torch.randn(256, hidden, generator=random) * torch.logspace(-1, 3, 256)[:, None]
    weights = 0.5 + torch.rand(256, 1, generator=random)
    inner = gated(x[:, : 2 * _INNER] + first, gate)[0]
    error = _expert(module, gate_up, down, (first, second))(x, weights) - (inner @ down.T + second) * weights
    return bool((error.abs() <= 1e-4 * (inner.abs() @ down.abs().T + second.abs() + 0.1)).all())


def gate_of(module: Any) -> Gate:
    """Raises if `Experts` cannot take this module's place."""
    kind, held = type(module).__name__, module.state_dict(keep_vars=True)
    if "gate_up_proj" not in held:
        raise ValueError(f"this {kind} has no gate, and only gated experts can be quantized")
    if extra := [name for name in held if name not in (*Experts.weight_names, *_BIASES)]:
        raise ValueError(f"this {kind} also has {extra[0]!r}, which would be lost")
    hidden = module.down_proj.shape[2 if is_transposed(module) else 1]
    try:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False), _float32():
            found = next((gate for gate in _candidates(module, hidden) if _matches(module, hidden, gate)), None)
    except (RuntimeError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"this {kind} cannot be run on sample inputs to find its gate: {error}") from error
    if found is None:
        activation = type(getattr(module, "act_fn", module)).__name__
        raise ValueError(f"this {kind} computes something that no Gate expresses; its activation is {activation}")
    return found


@contextmanager
def _float32() -> Iterator[None]:
    """transformers builds a model under a default dtype of its own."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
