"""`quantize`, with the steps that it can fuse."""

from functools import partial
from typing import Any, NamedTuple

import torch

from narrowgemm_formats import ELEMENTS, Format
from narrowgemm_reference import Gate

from .._dispatch.program import Program, Step
from .._dispatch.registry import find_layout
from .._dispatch.settings import Settings
from .._tensor.dtypes import FLOATS, STORAGE, check_device, check_tensor
from .._tensor.parts import check_transforms, checked_global_scale
from .._tensor.qtensor import QTensor, checked_layout, in_layout
from ..backend.operands import View
from ..backend.problems import Normalization, Prologue, QuantizeProblem
from . import arguments, static_scales
from .autograd import overwritten, recorded, without_gradient
from .library import Op, Options, Result, Results
from .matrices import NeedsCopyError, fold, fold_operand, rows_are_independent
from .norm import Norm

_BROADCAST = ("norm_weight", "norm_bias", "multiplier")


class QuantizeCall(NamedTuple):
    """`scale` is a static one, and comes with the plain layout. `rule` is the MX rule of a dynamic one.

    `into` is the caller's own tensors for the results, if there is neither a residual nor a zero point.
    """

    x: torch.Tensor
    format: Format
    rule: str | None = None
    layout: str = "plain"
    scale: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    norm: Normalization | None = None
    norm_weight: torch.Tensor | None = None
    norm_bias: torch.Tensor | None = None
    gate: Gate | None = None
    multiplier: torch.Tensor | None = None
    hadamard: int | None = None
    into: tuple[torch.Tensor, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's."""
        return (*self.x.shape[:-1], self.x.shape[-1] // 2) if self.gate is not None else tuple(self.x.shape)

    def run(self) -> Results:
        """The data, then the scales and zero points that it has found."""
        tensors = (self.x, self.scale, self.global_scale, self.norm_weight, self.norm_bias, self.multiplier)
        norm = (None, 0.0) if self.norm is None else self.norm
        options = (self.format.name, self.rule, self.layout, self.hadamard, *norm, *arguments.gate_options(self.gate))
        if self.into:
            return _INTO[len(self.into)]((*tensors, *self.into), options)
        ops = _STATIC if self.scale is not None else _WITH_ZERO_POINT if self.format.zero_point else _DYNAMIC
        return ops[0](tensors, options) if self.residual is None else ops[1]((*tensors, self.residual), options)

    @staticmethod
    def parse(tensors: Any, options: Options, into: bool = False) -> "QuantizeCall":
        x, scale, global_scale, norm_weight, norm_bias, multiplier, *written = tensors
        residual = written[0] if written and not into else None
        format, rule, layout, hadamard, kind, eps = options[:6]
        norm, gate = None if kind is None else Normalization(kind, eps), arguments.gate_from(options[6:])
        fused = (residual, norm, norm_weight, norm_bias, gate, multiplier, hadamard)
        return QuantizeCall(x, Format.of(format), rule, layout, scale, global_scale, *fused, tuple(written * into))

    def check(self) -> dict[str, Result]:
        parts = self.parts()
        return {} if self.into else parts

    def parts(self) -> dict[str, Result]:
        """Those that it writes."""
        x, format, shape = self.x, self.format, self.shape
        self._check_prologue()
        format.data_shape(shape)
        data, scale = checked_layout(self.layout, format, shape).stored_shapes(format, shape)
        if self.scale is not None:
            check_device("scale", self.scale, "x", x.device)
            format.plain_scale_shape(self.scale.shape, shape)
        checked_global_scale(self.global_scale, format, shape, x.device)
        results = {"data": Result(data, STORAGE[format.element])}
        if self.scale is None:
            results["scale"] = Result(scale or format.scale_shape(shape), STORAGE[format.scale])
        if format.zero_point:
            results["zero_point"] = Result(format.scale_shape(shape), torch.int8)
        return results

    def _check_prologue(self) -> None:
        x, residual = self.x, self.residual
        if self.gate is not None and self.norm is not None:
            raise ValueError("both norm and gate were given; use one of them")
        if self.gate is not None and x.shape[-1] % 2:
            raise ValueError(f"x has {x.shape[-1]} columns, but a gate pairs them up; use an even number")
        if residual is not None:
            check_device("residual", residual, "x", x.device)
            if residual.dtype != x.dtype:
                raise TypeError(f"residual is {residual.dtype}; use the type of x, {x.dtype}")
            if residual.shape != x.shape:
                raise ValueError(f"residual has shape {list(residual.shape)}; use that of x, {list(x.shape)}")
        for name, tensor in (("the norm's weight", self.norm_weight), ("the norm's bias", self.norm_bias)):
            if tensor is not None:
                check_device(name, tensor, "x", x.device)
                sizes = zip(reversed(tensor.shape), reversed(x.shape), strict=False)
                if tensor.ndim > x.ndim or any(ours != 1 and ours != theirs for ours, theirs in sizes):
                    raise ValueError(
                        f"{name} has shape {list(tensor.shape)}; use one that broadcasts to {list(x.shape)}"
                    )
        check_transforms(self.multiplier, self.hadamard, self.shape[-1], x.device)

    def quantized(self, results: Results, **records: Any) -> QTensor:
        scale = results[1] if self.scale is None else self.scale
        shape, zero_point = None if self.layout == "plain" else self.shape, results[2] if len(results) > 2 else None
        transforms = (None if self.multiplier is None else self.multiplier.detach(), self.hadamard)
        parts = (results[0], scale, self.format, self.layout, shape, zero_point, self.global_scale)
        return QTensor(*parts, *transforms, **records)

    def unwritten(self, device: torch.device | str) -> QTensor:
        return self.quantized(
            [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.parts().values()]
        )

    def problem(self, settings: Settings) -> QuantizeProblem:
        """Of a call with no size zero. It raises `NeedsCopyError` if a tensor is no batch of matrices as it lies."""
        q = self.quantized(self.into) if self.into else self.unwritten("meta")
        try:
            return self._folded(settings, q, None if rows_are_independent(q) else self.x.shape[:-2])
        except NeedsCopyError:  # such as a norm's weight for each sample
            return self._folded(settings, q, self.x.shape[:-2])

    def _folded(self, settings: Settings, q: QTensor, leading: tuple[int, ...] | None) -> QuantizeProblem:
        x, views = fold(self.x, leading), dict[str, Any]()
        for name in _BROADCAST:
            if (tensor := getattr(self, name)) is not None:
                view = fold(tensor.detach().expand(self.shape), leading)
                views[name] = view._replace(
                    strides=(view.strides[0], view.strides[1] * (x.shape[1] > 1), view.strides[2])
                )
        residual = None if self.residual is None else fold(self.residual, leading)
        prologue = Prologue(residual, self.norm, gate=self.gate, hadamard=self.hadamard, **views)
        target, out = settings.target_for(self.x.device), fold_operand(q, leading)
        return QuantizeProblem(target, x, self.format, out, self.rule, self.scale is not None, prologue)

    def describe(self, program: Program) -> None:
        if self.x.numel() == 0:
            program.detour = _then_copy if self.into else _of_nothing
            return
        try:
            step = add_quantizer(
                program, self.problem(program.settings), scale="out_scale" if self.into[1:] else "scale"
            )
            if step.converts:
                program.detour = partial(_through_layout, step.choice.problem.out.layout)
        except NeedsCopyError:
            program.detour = _on_copies
        if self.into and program.detour:
            program.detour = _then_copy


def add_quantizer(program: Program, problem: QuantizeProblem, **names: str) -> Step:
    """`names` has the program's name for each of the kernel's tensors that it calls otherwise."""
    views = vars(problem.prologue) | problem.out.parts | {"x": problem.x}
    tensors = {name: names.get(name, name) for name, view in views.items() if isinstance(view, View)}
    written = ("data", "zero_point", "residual") if problem.static else ("data", "scale", "zero_point", "residual")
    writes = {name: tensors.pop(name) for name in written if name in tensors}
    return program.add(problem, tensors, writes)


def _of_nothing(call: QuantizeCall) -> Results:
    """Every scale and zero point is that of a group of zeros."""
    results = [call.x.new_empty(size=shape, dtype=dtype) for shape, dtype in call.check().values()]
    least = -ELEMENTS[call.format.element].largest - 1
    for part, value in zip(results[1:], (call.format.scale != "e8m0", least), strict=False):
        part.copy_(torch.ones(()) * value)
    return results


def copied_to_dense(call: QuantizeCall) -> QuantizeCall:
    dense: dict[str, Any] = {}
    for name in ("x", "residual", "scale", "global_scale", "norm_weight", "norm_bias"):
        if (tensor := getattr(call, name)) is not None:
            by_sample = name.startswith("norm") and tensor.ndim > 2
            dense[name] = (tensor.expand(*call.shape[:-2], -1, -1) if by_sample else tensor).contiguous()
    return call._replace(into=(), **dense)


def _on_copies(call: QuantizeCall) -> Results:
    copied = copied_to_dense(call)
    results = copied.run()
    if call.residual is not None and copied.residual is not None:
        call.residual.copy_(copied.residual)
    return results


def _then_copy(call: QuantizeCall) -> Results:
    for ours, theirs in zip(call._replace(into=()).run(), call.into, strict=True):
        theirs.copy_(ours)
    return ()


def _through_layout(layout: str, call: QuantizeCall) -> Results:
    """The best quantizer writes another layout than the one that was asked for."""
    first = call._replace(layout=layout)
    results = first.run()
    q = in_layout(first.quantized(results), call.layout)
    return q.data, q.scale, *results[2:]


def _op(name: str, results: int, *overwrites: str) -> Op:
    tensors = ("x", "scale", "global_scale", *_BROADCAST, *overwrites)
    options = f"str format, str? rounding, str layout, int? hadamard, str? norm, float eps, {arguments.GATE_SCHEMA}"
    parse = partial(QuantizeCall.parse, into=results == 0)
    return Op(name, tensors, options, parse, results=results, overwrites=overwrites)


# An op's schema fixes how many tensors it returns and which it overwrites. Each pair is without a residual, and with.
_STATIC, _DYNAMIC, _WITH_ZERO_POINT = (
    (_op(name, results), _op(f"{name}_residual", results, "residual"))
    for name, results in (("quantize_static", 1), ("quantize", 2), ("quantize_zero_point", 3))
)
_INTO = {1: _op("quantize_static_out", 0, "data"), 2: _op("quantize_out", 0, "data", "out_scale")}


def quantize_call(
    x: torch.Tensor,
    format: Format | str,
    *,
    scale: torch.Tensor | float | None = None,
    global_scale: torch.Tensor | float | None = None,
    rounding: str | None = None,
    layout: str = "plain",
    norm: Norm | None = None,
    residual: torch.Tensor | None = None,
    gate: Gate | None = None,
    multiplier: torch.Tensor | None = None,
    hadamard: int | None = None,
) -> QuantizeCall:
    """The record of `quantize`'s arguments, whose types have been checked, with its own copy of each given scale."""
    check_tensor("x", x, FLOATS)
    format = Format.of(format)
    if x.ndim == 0:
        raise ValueError("x has no dimensions; use a shape [..., K]")
    if layout != "plain":
        find_layout(layout)
    if residual is not None:
        check_tensor("residual", residual, FLOATS)
    if gate is not None:
        arguments.check_gate(gate)
    shape = x.shape if gate is None else (*x.shape[:-1], x.shape[-1] // 2)
    check_transforms(multiplier, hadamard, shape[-1], x.device)
    normalization, weight, bias = None, None, None
    if norm is not None:
        if not isinstance(norm, Norm):
            raise TypeError(f"norm is a {type(norm).__name__}; use a Norm")
        normalization = Normalization(norm.kind, float(norm.eps))
        weight, bias = (t if t is None or t.dtype != torch.float64 else t.float() for t in (norm.weight, norm.bias))
    rule = format.scale_rule(rounding)
    if scale is not None:
        if rounding is not None:
            raise ValueError(f"rounding is {rounding!r}, but a static scale is not rounded; leave one of them out")
        checked_layout(layout, format, shape)
        scale, rule, layout = static_scales.static_scale(scale, format, shape, x.device), None, "plain"
    if global_scale is not None:
        global_scale = static_scales.static_global_scale(global_scale, format, shape, x.device)
    elif format.global_scale:
        if scale is not None or residual is not None or norm is not None or gate is not None:
            raise ValueError(f"{format} needs a static global scale with these options; pass global_scale=")
        global_scale = static_scales.dynamic_global_scale(x.detach(), format, multiplier, hadamard)
    fused = (residual, normalization, weight, bias, gate, multiplier, hadamard)
    return QuantizeCall(x, format, rule, layout, scale, global_scale, *fused)


def _quantize_into(out: QTensor, call: QuantizeCall) -> QTensor:
    arguments.check_weight("out", out)
    check_device("out", out.data, "x", call.x.device)
    if out.format.name != call.format.name or tuple(out.shape) != call.shape:
        raise ValueError(f"out is {out!r}; use {call.format} of shape {list(call.shape)}")
    if out.hadamard != call.hadamard:
        raise ValueError(f"hadamard is {call.hadamard}, but out.hadamard is {out.hadamard}; make them the same")
    if len(out.parts) > 2 or call.multiplier is not None or call.residual is not None:
        raise ValueError("out holds data and scales alone; leave it out with a residual, a multiplier or this format")
    QTensor.from_parts(out.data, out.scale, out.format, layout=out.layout, shape=out._shape)
    if out.scale.ndim != len(call.format.scale_shape(call.shape)) or (call.scale is not None and out.layout != "plain"):
        raise ValueError("out must have the scales that quantize makes, and be plain if they are static")
    if call.scale is None:
        call._replace(layout=out.layout, into=(out.data, out.scale)).run()
    else:
        call._replace(into=(out.data,)).run()
        if call.scale is not out.scale:
            out.scale.copy_(call.scale)
    return out


def quantize(
    x: torch.Tensor,
    format: Format | str,
    *,
    scale: torch.Tensor | float | None = None,
    global_scale: torch.Tensor | float | None = None,
    rounding: str | None = None,
    layout: str = "plain",
    norm: Norm | None = None,
    residual: torch.Tensor | None = None,
    gate: Gate | None = None,
    multiplier: torch.Tensor | None = None,
    hadamard: int | None = None,
    out: QTensor | None = None,
) -> QTensor:
    """Quantize `[..., K]` floats.

    `scale` makes it static, `global_scale` fixes nvfp4's, and `rounding` is an MX rule.

    On the way, in this order: add `residual` and overwrite it with the sum; apply `norm` or `gate`; multiply by a
    vector over K; and rotate each block of `hadamard` columns. `out` takes the result, in its own layout.
    """
    in_place = isinstance(out, QTensor) and scale is out.scale
    call = quantize_call(
        x, format, scale=None if in_place else scale, global_scale=global_scale, rounding=rounding, layout=layout,
        norm=norm, residual=residual, gate=gate, multiplier=multiplier, hadamard=hadamard,
    )  # fmt: skip
    if out is not None:
        return _quantize_into(out, call._replace(scale=out.scale, rule=None) if in_place else call)
    results, history = call.run(), None
    # Quantizing a parameter makes a weight, which is a constant and must not keep the parameter alive.
    constant = isinstance(x, torch.nn.Parameter)
    inputs = recorded(None if constant else x, residual, call.norm_weight, call.norm_bias, multiplier)
    if inputs:
        history = without_gradient("quantize", x.new_empty(size=(0,), dtype=x.dtype), inputs)
    if residual is not None:
        overwritten("quantize", residual, recorded(x))
    q = call.quantized(results, _given_scale=global_scale if scale is None else scale, _history=history)
    return q if layout == q.layout else in_layout(q, layout)
