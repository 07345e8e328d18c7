"""A mixture-of-experts layer to time: random weights, routings that keep them cold, and the result to expect."""

from functools import cached_property
from typing import Any, NamedTuple

import torch

import narrowgemm as ng
from narrowgemm_formats import ELEMENTS, Format

from .checks import check_near, quantized, values_of

GATE = ng.Gate("silu")

DISTINCT = 7  # the experts repeat this many matrices, at separate addresses; a prime hides no power-of-two slip
_LARGEST_INPUT = 8  # that a static scale allows for
_SKEW = 1.2  # of Zipf's law: with 128 experts and one slot, the five most popular take half of the tokens
_TOLERANCE = 0.05  # a last-place difference before the second quantizer moves a few values by a whole step


class LayerShape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int

    def padded(self, hidden: int, intermediate: int) -> "LayerShape":
        """With those sizes rounded up to the given multiples."""
        return self._replace(
            hidden=self.hidden + -self.hidden % hidden,
            intermediate=self.intermediate + -self.intermediate % intermediate,
        )


class Routing(NamedTuple):
    """Both are [tokens, top_k]."""

    ids: torch.Tensor
    weights: torch.Tensor


def routings(shape: LayerShape, tokens: int, count: int, device: torch.device, skewed: bool = False) -> list[Routing]:
    """Each numbers the experts from another start, so that successive calls read different weights."""
    generator = torch.Generator(device).manual_seed(tokens)
    rank = torch.arange(1, shape.experts + 1, device=device)
    popularity = (rank ** (-_SKEW * skewed)).expand(tokens, -1)
    ids = torch.multinomial(popularity, shape.top_k, generator=generator) if tokens > 1 else rank[None, : shape.top_k]
    weights = torch.randn(tokens, shape.top_k, device=device, generator=generator).softmax(-1)
    scattered = torch.randperm(shape.experts, device=device, generator=generator).int()
    step = max(shape.top_k, shape.experts // count)
    return [Routing(scattered[(ids + turn * step) % shape.experts], weights) for turn in range(count)]


def repeated(part: torch.Tensor, count: int) -> torch.Tensor:
    """From an entry for each distinct matrix to one for each expert. A part that all share is left alone."""
    source = torch.arange(count, device=part.device) % len(part)
    return part.contiguous().view(torch.uint8)[source].view(part.dtype) if part.ndim > 1 else part


def _static_scale(kind: object) -> dict[str, float]:
    """The argument of `quantize` that keeps a format's scale from mixing tokens, if it needs one."""
    if not isinstance(kind, Format | str):
        return {}
    format = Format.of(kind)
    scale = _LARGEST_INPUT / ELEMENTS[format.element].largest
    if format.global_scale:
        return {"global_scale": scale / ELEMENTS[format.scale].largest}
    return {"scale": scale} if format.per_tensor else {}


def _rounded(x: torch.Tensor, kind: object) -> torch.Tensor:
    return values_of(quantized(x, kind, **_static_scale(kind)) if isinstance(kind, Format | str) else x)


class LayerWeights:
    """`gate_up` and `down` hold only the distinct matrices."""

    def __init__(self, shape: LayerShape, format: str, device: torch.device) -> None:
        generator, distinct = torch.Generator(device).manual_seed(0), min(DISTINCT, shape.experts)

        def drawn(n: int, k: int) -> ng.QTensor:
            floats = torch.randn(distinct, n, k, dtype=torch.bfloat16, device=device, generator=generator)
            return quantized(floats.mul_(k**-0.5), format)

        self.shape, self._source = shape, torch.arange(shape.experts, device=device) % distinct
        self.gate_up, self.down = drawn(2 * shape.intermediate, shape.hidden), drawn(shape.hidden, shape.intermediate)

    def stacked(self, part: torch.Tensor) -> torch.Tensor:
        return repeated(part, self.shape.experts)

    def stacks(self) -> tuple[ng.QTensor, ng.QTensor]:
        gate_up, down = (w.map(self.stacked) for w in (self.gate_up, self.down))
        return gate_up, down

    def bytes_read(self, routing: Routing) -> int:
        """The weights of the experts that have a token."""
        return len(routing.ids.unique()) * (self.gate_up.nbytes + self.down.nbytes) // self.down.shape[0]

    @cached_property
    def _values(self) -> list[torch.Tensor]:
        return [values_of(w) for w in (self.gate_up, self.down)]

    def expected(self, x: torch.Tensor, routing: Routing, first: object = None, second: object = None) -> torch.Tensor:
        """The layer's output, with each GEMM's input quantized if a format is given for it.

        It rounds only where the layer does, since the second quantizer turns a small difference into whole steps.
        """
        out, a = torch.zeros_like(x, dtype=torch.float32), _rounded(x, first)
        for source, (gate_up, down) in enumerate(zip(*self._values, strict=True)):
            gate, up = (a @ gate_up.T).to(x.dtype).float().chunk(2, -1)
            hidden = _rounded((torch.nn.functional.silu(gate) * up).to(x.dtype), second)
            share = (routing.weights * (self._source[routing.ids] == source)).sum(1, keepdim=True)
            out.addcmul_(share, hidden @ down.T)
        return out


class OurLayer:
    def __init__(self, weights: LayerWeights, activations: str | torch.dtype) -> None:
        self.weights, self._activations = weights, activations
        scales = [*_static_scale(activations).values()] * 2 or None
        self.experts = ng.prepare_experts(*weights.stacks(), activations=activations, gate=GATE, input_scales=scales)

    def __call__(self, x: torch.Tensor, routing: Routing, **options: Any) -> torch.Tensor:
        return ng.moe(x, self.experts, *routing, **options)

    def check(self, y: torch.Tensor, x: torch.Tensor, routing: Routing) -> None:
        check_near(y, self.weights.expected(x, routing, self._activations, self.experts.intermediate), _TOLERANCE)
