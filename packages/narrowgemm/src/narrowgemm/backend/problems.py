"""Hashable descriptions of work: all that choosing and planning a kernel may depend on.

No size in a problem is zero. Every field that has a default is a *feature*, named after the field, and a problem uses
that feature when the field holds anything else. A kernel is offered only problems whose features it has declared, so
a new field is declined everywhere until a kernel opts in.
"""

from dataclasses import MISSING, dataclass, field, fields
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple

from narrowgemm_formats import Format
from narrowgemm_reference import Gate

from .operands import Operand, View
from .targets import Target

_NO_FEATURE = {"feature": False}


@cache
def _defaults(kind: type) -> dict[str, Any]:
    return {entry.name: entry.default for entry in fields(kind) if entry.init and entry.metadata.get("feature", True)}


@cache
def _format_features(format: Format, operand: str) -> list[str]:
    return [f"{operand}_{name}" for name in _features(format)]


def _features(record: Any) -> list[str]:
    found: list[str] = []
    for name, default in _defaults(record.__class__).items():
        value = getattr(record, name)
        if value is default or (default is MISSING and type(value) is int):
            continue
        if isinstance(value, Operand):
            found += _format_features(value.format, name) if value.format else ()
        elif isinstance(value, (Epilogue, TileScheduler, Prologue)):
            found += _features(value)
        elif default is not MISSING and value != default:
            found.append(name)
    return found


class Signature(NamedTuple):
    """How a tuned table knows a problem. A quantizer has its format under `activations`, no `weights` and N = 0."""

    activations: str
    weights: str
    layout: str
    options: str
    batch: int
    n: int
    k: int
    m: int


@dataclass(frozen=True)
class Problem:
    target: Target

    # A product is what `use(backend=...)` insists on. For other work the next best kernel serves where it cannot.
    is_product: ClassVar[bool] = False

    @cached_property
    def features(self) -> frozenset[str]:
        """A format's features go under its operand's name, as in "w_zero_point"."""
        return frozenset(_features(self))

    @property
    def signature(self) -> Signature | None:
        """None for a kind of problem that is not tuned."""
        return None

    def logical_shape(self, operand: str) -> tuple[int, int, int]:
        """[batch, rows, k] of the `Operand` in that field."""
        raise KeyError(operand)


@dataclass(frozen=True)
class Epilogue:
    """What follows the sum: the bias, a tensor "bias" of [batch, n], then an activation or a gate.

    A gate rounds `g` and `u` to the output's type, and leaves n / 2 columns.
    """

    bias: View | None = None
    activation: str | None = None
    gate: Gate | None = None


class Slots(NamedTuple):
    """Routing as the caller gave it: a dense tensor "ids", with an entry for each slot, and maybe "expert_map".

    A slot is skipped if its id is outside the map, or the expert that it names is outside the weights.
    Slot i takes row `i // per_row` of the activations.
    """

    ids: View
    expert_map: View | None
    per_row: int


@dataclass(frozen=True)
class TileScheduler:
    """Which rows meet which of the weight's matrices. By default matrix b of `a` meets matrix b of `w`.

    Each `View` is a dense int32 or int64 vector on the device, in the tensor of the field's name. No value in it may
    cause an access out of bounds, and a matrix that meets no row is not read. The activations are plain.

    `counts`: as the default, but the rows of matrix b from `counts[b]` on are neither read nor need be written.
    `offsets`: `a` and `out` are one matrix, whose rows up to `offsets[b]` meet matrix b. Later rows are zeroed if
    `zero_rest`. With `gather`, row i of `out` takes row `gather[i]` of `a`, which is always there.
    `slots`: `a` and `out` are one matrix, and row i of `out` is slot i's. A skipped slot's row need not be written.
    """

    counts: View | None = None
    offsets: View | None = None
    zero_rest: bool = False
    gather: View | None = None
    slots: Slots | None = None
    typical_rows: int = field(default=0, metadata=_NO_FEATURE)  # that meet a matrix: a hint for the choice of tile

    @property
    def grouped(self) -> bool:
        """Whether all of the weight's matrices share one matrix of activations, each taking its own rows."""
        return self.offsets is not None or self.slots is not None


@dataclass(frozen=True)
class GemmProblem(Problem):
    """`out[b] = epilogue(a[b] @ w[b].T)` for `batch` matrices. `n` counts the weight's rows, and `k` elements.

    Its tensors are the parts of "a" and "w", "out" ([batch, m, columns]), and those of the epilogue and scheduler.
    """

    batch: int
    m: int
    n: int
    k: int
    a: Operand
    w: Operand
    out: View
    epilogue: Epilogue = Epilogue()
    scheduler: TileScheduler = TileScheduler()
    fast_accum: bool = False
    batch_invariant: bool = False

    is_product: ClassVar[bool] = True

    @property
    def signature(self) -> Signature:
        tuned_apart = ("fast_accum", "batch_invariant", "gate", "counts", "offsets", "gather", "slots")
        options = " ".join([name for name in tuned_apart if name in self.features])
        a, w = self.a.format or self.a.element, self.w.format
        return Signature(str(a), str(w), self.w.layout, options, self.batch, self.n, self.k, self.m)

    def logical_shape(self, operand: str) -> tuple[int, int, int]:
        return (self.w.data.shape[0], self.n, self.k) if operand == "w" else (self.a.data.shape[0], self.m, self.k)


class Normalization(NamedTuple):
    """`kind` is "rms" or "layer"."""

    kind: str
    eps: float


@dataclass(frozen=True)
class Prologue:
    """What precedes quantizing, in this order, in float32. Each `View` is the tensor of the field's name.

    `residual` has the shape of `x` and is overwritten with their sum, rounded to the type of `x`; later steps see that
    rounded sum. A gate halves K. `norm_weight`, `norm_bias` and `multiplier` are [batch, rows, k], with stride 0 where
    they are broadcast. `hadamard` is a power of two that divides k. The result is rounded to the type of `x`.
    """

    residual: View | None = None
    norm: Normalization | None = None
    norm_weight: View | None = None
    norm_bias: View | None = None
    gate: Gate | None = None
    multiplier: View | None = None
    hadamard: int | None = None


@dataclass(frozen=True)
class QuantizeProblem(Problem):
    """The tensor "x", of [batch, rows, k], or 2k under a gate, goes to the parts of `out`.

    Those are the tensors "data", "scale" and "zero_point". A static problem reads "scale" instead of writing it.
    "global_scale" is always read.
    """

    x: View
    format: Format
    out: Operand
    rounding: str | None = field(default=None, metadata=_NO_FEATURE)
    static: bool = False
    prologue: Prologue = Prologue()

    @property
    def signature(self) -> Signature:
        batch, m, k = self.logical_shape("out")
        fused = [name for name in ("residual", "norm", "gate", "multiplier", "hadamard") if name in self.features]
        options = " ".join(["static"] * self.static + ["float32"] * (self.x.dtype.itemsize == 4) + fused)
        return Signature(self.format.name, "", self.out.layout, options, batch, 0, k, m)

    def logical_shape(self, operand: str) -> tuple[int, int, int]:
        batch, rows, k = self.x.shape
        return batch, rows, k // 2 if self.prologue.gate else k


@dataclass(frozen=True)
class RouteProblem(Problem):
    """A stable sort of the slots by expert, which leaves out the skipped ones. It writes three int32 vectors.

    "offsets" and "gather" are those of `TileScheduler`; entries of "gather" past the last offset are unspecified.
    "positions" has each slot's place in the sorted order, or -1 if it is skipped.
    """

    slots: Slots
    experts: int


@dataclass(frozen=True)
class CombineProblem(Problem):
    """Row t of "out" ([tokens, h]) is the float32 sum, in slot order, of token t's rows of "y" ([slots, h]).

    Each is multiplied by its entry of "weights" ([tokens, top_k]), if there are any. If `sorted`, slot i has row
    `positions[i]`, as `RouteProblem` wrote it; else it has row i. A skipped slot adds nothing, whatever its row and
    its weight hold.
    """

    y: View
    weights: View | None
    out: View
    slots: Slots
    experts: int
    sorted: bool
