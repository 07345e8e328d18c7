"""The gate of a gated linear unit, such as SwiGLU."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from .activations import ACTIVATIONS, activate, times_sigmoid
from .arrays import Values, doubles


@dataclass(frozen=True)
class Gate:
    """`activation(g) * (u + beta)`, after clamping `g` above at `limit` and `u` on both sides.

    "silu" is `g * sigmoid(alpha * g)`. Gate columns precede up columns, or alternate with them if `interleaved`.
    """

    activation: str
    _: KW_ONLY
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None
    interleaved: bool = False

    def __post_init__(self) -> None:
        if self.activation not in tuple(ACTIVATIONS):
            raise ValueError(f"activation is {self.activation!r}; use one of {', '.join(ACTIVATIONS)}")
        for name in ("alpha", "beta") if self.limit is None else ("alpha", "beta", "limit"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | float):
                raise TypeError(f"{name} is {value!r}; use a number")
            if not math.isfinite(value) or (name != "beta" and value <= 0):
                raise ValueError(f"{name} is {value}; use a finite number{' above 0' * (name != 'beta')}")
            object.__setattr__(self, name, float(value))
        if self.alpha != 1 and self.activation != "silu":
            raise ValueError(f"alpha is {self.alpha}, but only silu has one; leave it out")
        if not isinstance(self.interleaved, bool):
            raise TypeError(f"interleaved is {self.interleaved!r}; use True or False")

    def columns(self, count: int) -> tuple[slice, slice]:
        """Where the gate and the up values lie among `count` columns."""
        if count % 2:
            raise ValueError(f"a gate pairs up columns, but there are {count}; use an even number")
        if self.interleaved:
            return slice(0, count, 2), slice(1, count, 2)
        return slice(0, count // 2), slice(count // 2, count)

    def factors(self, y: Values) -> tuple[Values, Values]:
        """`activation(g)` and `u + beta`, in float64."""
        g, u = (doubles(y[..., columns]) for columns in self.columns(y.shape[-1]))
        if self.limit is not None:
            g, u = g.clip(max=self.limit), u.clip(-self.limit, self.limit)
        with np.errstate(all="ignore"):
            activated = times_sigmoid(g, self.alpha * g) if self.activation == "silu" else activate(g, self.activation)
        return activated, u + self.beta

    def __call__(self, y: Values) -> Values:
        """[..., 2I] to [..., I], in float64."""
        activated, up = self.factors(y)
        with np.errstate(all="ignore"):
            return activated * up
