"""`gemm`: dense, batched, grouped and masked."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as functional

from narrowgemm_reference import ACTIVATIONS, Gate

from .._dispatch.program import Program
from .._dispatch.settings import Settings
from .._tensor.dtypes import FLOATS, check_device, check_tensor, either
from .._tensor.qtensor import QTensor, in_layout, unwrapped
from ..backend.operands import ALIGNMENT, View
from ..backend.problems import Epilogue, GemmProblem, TileScheduler
from . import arguments
from .arguments import gate_options, options_of, parts_of
from .autograd import overwritten, recorded, without_gradient
from .library import Op, Options, Result, Results, Tensors
from .matrices import NeedsCopyError, fold, fold_bias, fold_operand, foldable, operand_tensors, rows_are_independent

INT8_K_LIMIT = 1 << 17  # 128 * 128 * K must fit an int32

_OUT_DTYPES = (*FLOATS, torch.int32)
_TORCH_ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


class GemmCall(NamedTuple):
    a: QTensor | torch.Tensor
    w: QTensor
    bias: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    counts: torch.Tensor | None = None
    out: torch.Tensor | None = None
    activation: str | None = None
    gate: Gate | None = None
    out_dtype: torch.dtype | None = None
    fast_accum: bool = False
    batch_invariant: bool = False

    def check_types(self) -> None:
        """All that must hold before the arguments can be a key."""
        arguments.check_weight("w", self.w)
        if isinstance(self.a, QTensor):
            arguments.check_transforms_agree(self.a.hadamard, self.a.multiplier is not None, self.w)
        else:
            check_tensor("a, if not a QTensor,", self.a, FLOATS)
            arguments.check_transforms_agree(None, False, self.w)
        if self.bias is not None:
            check_tensor("bias", self.bias, FLOATS)
        if self.out is not None:
            check_tensor("out", self.out, _OUT_DTYPES)
        if self.activation is not None and self.activation not in tuple(ACTIVATIONS):
            raise ValueError(f"activation is {self.activation!r}; use None or one of {', '.join(ACTIVATIONS)}")
        if self.out_dtype is not None and self.out_dtype not in _OUT_DTYPES:
            raise TypeError(f"out_dtype is {self.out_dtype!r}; use {either(_OUT_DTYPES)}")

    def run(self) -> Results:
        a, w, bias, offsets, counts, out, activation, gate, out_dtype, fast_accum, batch_invariant = self
        tensors = (*parts_of(a), *parts_of(w), bias, offsets, counts)
        modes = (activation, out_dtype, bool(fast_accum), bool(batch_invariant))
        options = (*options_of(a), *options_of(w), *gate_options(gate), *modes)
        return GEMM(tensors, options) if out is None else GEMM_OUT((*tensors, out), options)

    @staticmethod
    def parse(tensors: Tensors, options: Options) -> "GemmCall":
        a, w = arguments.operand_from(tensors[:4], options[:3]), arguments.operand_from(tensors[4:8], options[3:6])
        bias, offsets, counts, out = (*tensors[8:], None)[:4]
        activation, *modes = options[11:]
        return GemmCall(a, w, bias, offsets, counts, out, activation, arguments.gate_from(options[6:11]), *modes)

    def check(self) -> dict[str, Result]:
        result = self.result()
        return {"out": result} if self.out is None else {}

    def result(self) -> Result:
        a, w, bias, out = self.a, self.w, self.bias, self.out
        named = {"a": parts_of(a)[0], "bias": bias, "out": out, "offsets": self.offsets, "counts": self.counts}
        for name, tensor in named.items():
            if tensor is not None:
                check_device(name, tensor, "w", w.device)
        if isinstance(a, QTensor):
            arguments.check_activation_format(a.format)
        shape = (*self._leading_shape(), self._columns())
        if bias is not None and bias.shape not in (w.shape[-2:-1], w.shape[:-1]):
            per_matrix = f" or {list(w.shape[:-1])}" if len(w.shape) > 2 else ""
            raise ValueError(f"bias has shape {list(bias.shape)}; use [{w.shape[-2]}]{per_matrix}")
        if out is not None and tuple(out.shape) != shape:
            raise ValueError(f"out has shape {list(out.shape)}; use {list(shape)}")
        return Result(shape, self._dtype())

    def _shape_error(self, wanted: str) -> ValueError:
        return ValueError(f"a has shape {list(self.a.shape)} and w has {list(self.w.shape)}; use {wanted}")

    def _leading_shape(self) -> tuple[int, ...]:
        a, w = self.a.shape, self.w.shape
        if len(a) < 1 or len(w) < 2 or a[-1] != w[-1]:
            raise self._shape_error("[..., M, K] and [..., N, K] with the same K")
        if self.offsets is not None and self.counts is not None:
            raise ValueError(
                "both offsets and counts were given; use offsets for sorted rows, or counts for masked ones"
            )
        if self.offsets is not None and (len(a), len(w)) != (2, 3):
            raise self._shape_error("[M, K] and [E, N, K] with offsets")
        if self.counts is not None and ((len(a), len(w)) != (3, 3) or a[0] != w[0]):
            raise self._shape_error("[E, M, K] and [E, N, K] with counts")
        for name, index in (("offsets", self.offsets), ("counts", self.counts)):
            if index is not None and tuple(index.shape) != (w[0],):
                raise ValueError(f"{name} has shape {list(index.shape)}; use [{w[0]}], one for each matrix of w")
        if len(w) == 2 or self.offsets is not None:
            return tuple(a[:-1])
        leading = list(zip(reversed(a[:-2]), reversed(w[:-2]), strict=False))
        if len(a) == 1 or any(ours != theirs and 1 not in (ours, theirs) for ours, theirs in leading):
            raise self._shape_error("[..., M, K] with leading dimensions that broadcast")
        return (*torch.broadcast_shapes(a[:-2], w[:-2]), a[-2])

    def _columns(self) -> int:
        n = self.w.shape[-2]
        if self.gate is None:
            return n
        if self.activation is not None:
            raise ValueError(f"activation is {self.activation!r}, but a gate has its own; leave one of them out")
        if n % 2:
            raise ValueError(f"N is {n}, but a gate pairs up the weight's rows; use an even N")
        return n // 2

    def _dtype(self) -> torch.dtype:
        a, w, out = self.a, self.w, self.out
        default = out.dtype if out is not None else torch.bfloat16 if isinstance(a, QTensor) else a.dtype
        dtype = self.out_dtype or default
        if out is not None and out.dtype != dtype:
            raise TypeError(f"out is {out.dtype} but out_dtype is {dtype}; make them agree, or leave one out")
        int8_pair = isinstance(a, QTensor) and a.format.element == w.format.element == "int8"
        if int8_pair and w.shape[-1] >= INT8_K_LIMIT:
            raise ValueError(f"K is {w.shape[-1]}, so an int8 sum could overflow; use K below {INT8_K_LIMIT}")
        if dtype == torch.int32 and (not int8_pair or w.format.zero_point):
            raise TypeError(f"out_dtype is torch.int32, which needs two int8 operands; use {either(FLOATS)}")
        if dtype == torch.int32 and (self.bias is not None or self.activation is not None or self.gate is not None):
            raise ValueError("out_dtype is torch.int32, the raw product; leave out bias and activation, or use a float")
        return dtype

    def problem(self, settings: Settings) -> GemmProblem:
        """Of a call with no size zero. It raises `NeedsCopyError` if a tensor is no batch of matrices as it lies."""
        a, w, (shape, dtype) = self.a, self.w, self.result()
        out = torch.empty(shape, dtype=dtype, device="meta") if self.out is None else self.out
        matrices = shape[:-2] if self.offsets is None else w.shape[:1]
        stacked = math.prod(w.shape[:-2]) == 1 and self.counts is None and rows_are_independent(a)
        leading = None if stacked else matrices
        out_view, scheduler = fold(out, leading), TileScheduler()
        batch, m, _ = out_view.shape
        if self.offsets is not None:
            batch = w.shape[0]
            scheduler = TileScheduler(offsets=View.of(self.offsets, ()), zero_rest=True, typical_rows=-(-m // batch))
        elif self.counts is not None:
            scheduler = TileScheduler(counts=View.of(self.counts, ()), typical_rows=m)
        return GemmProblem(
            settings.target_for(w.device),
            *(batch, m, w.shape[-2], w.shape[-1]),
            a=fold_operand(a, leading),
            w=fold_operand(w, matrices),
            out=out_view,
            epilogue=Epilogue(fold_bias(self.bias, matrices), self.activation, self.gate),
            scheduler=scheduler,
            fast_accum=bool(self.fast_accum),
            batch_invariant=bool(self.batch_invariant),
        )

    def describe(self, program: Program) -> None:
        if 0 in (*self.result().shape, *self.w.shape):
            program.detour = _empty_sum
            return
        try:
            problem = self.problem(program.settings)
        except NeedsCopyError:
            program.detour = lambda call: _on_copies(call, copied_to_fold(call))
            return
        if self.batch_invariant and not all(map(is_canonical, (*parts_of(self.a), self.out))):
            program.detour = lambda call: _on_copies(call, copied_to_canonical(call))
            return
        reads = operand_tensors("a", "a", problem.a) | operand_tensors("w", "w", problem.w)
        reads |= {name: name for name in ("bias", "offsets", "counts") if getattr(self, name) is not None}
        step = program.add(problem, reads, {"out": "out"})
        if step.converts:
            a_layout, w_layout = step.choice.problem.a.layout, step.choice.problem.w.layout

            def converted(call: GemmCall) -> Results:
                a = in_layout(call.a, a_layout) if isinstance(call.a, QTensor) else call.a
                return call._replace(a=a, w=in_layout(call.w, w_layout)).run()

            program.detour = converted


def is_canonical(tensor: torch.Tensor | None) -> bool:
    """Whether it lies as a new tensor would. Kernels round differently, and each takes only some strides."""
    return tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0)


def canonical(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_canonical(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def copied_to_canonical(call: GemmCall) -> GemmCall:
    a = call.a.map(canonical) if isinstance(call.a, QTensor) else canonical(call.a)
    return call._replace(a=a, out=None, out_dtype=call.result().dtype)


def copied_to_fold(call: GemmCall) -> GemmCall:
    shape, dtype = call.result()
    leading = shape[:-2] if call.offsets is None else call.w.shape[:1]

    def copied(q: QTensor) -> QTensor:
        """Parts that hold several matrices are broadcast together, so that they still make one QTensor."""
        if math.prod(q.shape[:-2]) == 1:
            return q
        parts = q.map(lambda part: part.expand(*leading, -1, -1).contiguous() if part.ndim > 2 else part)
        return replace(parts, _shape=q._shape and (*leading, *q.shape[-2:]))

    a, w, bias = copied(call.a) if isinstance(call.a, QTensor) else foldable(call.a, leading), copied(call.w), call.bias
    if bias is not None and bias.ndim > 1:
        bias = bias.expand(*w.shape[:-1]).contiguous()
    return call._replace(a=a, w=w, bias=bias, out=None, out_dtype=dtype)


def _on_copies(call: GemmCall, copied: GemmCall) -> Results:
    (result,) = copied.run()
    if call.out is None:
        return (result,)
    call.out.copy_(result)
    return ()


def _empty_sum(call: GemmCall) -> Results:
    """There is nothing to write, or K is 0 and the sums are the bias."""
    (shape, dtype), w = call.result(), call.w
    out = w.data.new_empty(size=shape, dtype=dtype) if call.out is None else call.out
    if call.bias is None or 0 in (*shape, *w.shape[:-1]):
        out.zero_()
    elif call.gate is None and call.offsets is None:
        bias = call.bias.float() if call.bias.ndim == 1 else call.bias.float().unsqueeze(-2)
        out.copy_(_TORCH_ACTIVATIONS[call.activation](bias))
    else:  # the kernels' own epilogue, on a K of zeros
        zeros = w.data.new_zeros((*w.shape[:-1], ALIGNMENT), dtype=torch.int8)
        weight = QTensor.from_parts(zeros, w.data.new_ones(1, dtype=torch.float32), "int8_tensor")
        a = w.data.new_zeros((*call.a.shape[:-1], ALIGNMENT), dtype=torch.bfloat16)
        call._replace(a=a, w=weight, out=out).run()
    return (out,) if call.out is None else ()


_TENSORS = (*arguments.part_names("a"), *arguments.part_names("w"), "bias", "offsets", "counts")
_OPTIONS = (
    f"{arguments.operand_schema('a')}, {arguments.operand_schema('w')}, {arguments.GATE_SCHEMA}, "
    "str? activation, ScalarType? out_dtype, bool fast_accum, bool batch_invariant"
)
GEMM = Op("gemm", _TENSORS, _OPTIONS, GemmCall.parse, results=1)
GEMM_OUT = Op("gemm_out", (*_TENSORS, "out"), _OPTIONS, GemmCall.parse, results=0, overwrites=["out"])


def gemm_call(
    a: QTensor | torch.Tensor,
    w: QTensor | torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    gate: Gate | None = None,
    offsets: torch.Tensor | None = None,
    counts: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> GemmCall:
    """The record of `gemm`'s arguments, whose types have been checked."""
    offsets, counts = arguments.checked_index("offsets", offsets), arguments.checked_index("counts", counts)
    modes = (activation, gate, out_dtype, fast_accum, batch_invariant)
    call = GemmCall(a, unwrapped(w), bias, offsets, counts, out, *modes)
    call.check_types()
    return call


def gemm(
    a: QTensor | torch.Tensor,
    w: QTensor | torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    gate: Gate | None = None,
    offsets: torch.Tensor | None = None,
    counts: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """`activation(a @ w.T + bias)`, for `a` of shape `[..., M, K]` and `w` of `[N, K]` or `[..., N, K]`.

    `w` is a QTensor or a quantized layer's weight. A `gate` takes the activation's place and leaves N / 2 columns.
    With `offsets`, `a` is `[M, K]`, and its rows up to `offsets[e]` meet matrix e of `w`; later rows give zeros.
    With `counts`, `a` is `[E, M, K]`, and only the first `counts[e]` rows of matrix e are read and have a result.

    The output type defaults to `out`'s, else a float `a`'s, else bf16. `fast_accum` lets Hopper keep
    its short fp8 accumulator for all of K. With `batch_invariant`, a row's bits depend on that row alone.
    """
    call = gemm_call(
        a, w, bias=bias, activation=activation, gate=gate, offsets=offsets, counts=counts,
        out_dtype=out_dtype, out=out, fast_accum=fast_accum, batch_invariant=batch_invariant,
    )  # fmt: skip
    results, inputs = call.run(), recorded(a, bias)
    return without_gradient("gemm", results[0], inputs) if out is None else overwritten("gemm", out, inputs)
