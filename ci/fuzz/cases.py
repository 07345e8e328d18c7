"""One call, described wholly by literals, so that its `repr` reproduces it."""

from dataclasses import dataclass
from typing import NamedTuple

FLOATS = ("bfloat16", "float16", "float32")


class Stored(NamedTuple):
    """An operand's format or float type, its layout, and the arrangements of its data and scales in memory."""

    kind: str
    layout: str = "plain"
    data: str = "dense"
    scale: str = "dense"


@dataclass(frozen=True, kw_only=True)
class Case:
    """Its config is number `pick` of those with this `tile` and `split` on a card of `processors`.

    A small card's schedules are legal on a large one, and split K or loop over tiles at sizes quick to check.
    """

    kernel: str
    tile: str
    split: bool = False
    processors: int = 1
    pick: int = 0
    batch: int = 1
    m: int = 1
    k: int = 1
    values: str = "exact"
    special: str | None = None
    seed: int = 0
    twice: bool = False

    @property
    def config_name(self):
        return self.tile + " split" * self.split

    @property
    def work(self):
        return self.batch * self.m * self.k

    @property
    def empty(self):
        return self.work == 0

    @property
    def leading(self):
        return () if self.batch == 1 else (self.batch,)


@dataclass(frozen=True, kw_only=True)
class GemmCase(Case):
    """`batched` names the operands that have the batch. With `out_data` None, the call allocates its result."""

    n: int = 1
    a: Stored
    w: Stored
    batched: str = "aw"
    bias: Stored | None = None
    activation: str | None = None
    out: str = "bfloat16"
    out_data: str | None = None
    fast_accum: bool = False

    @property
    def work(self):
        return super().work * self.n

    @property
    def formats(self):
        return f"{self.a.kind} x {self.w.kind}"


@dataclass(frozen=True, kw_only=True)
class QuantizeCase(Case):
    """`static` is the arrangement of a given scale."""

    x: Stored
    format: str
    layout: str = "plain"
    rounding: str | None = None
    static: str | None = None

    @property
    def formats(self):
        return f"{self.x.kind} to {self.format}"
