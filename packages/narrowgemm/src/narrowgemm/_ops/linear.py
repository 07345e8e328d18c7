"""A layer's product: its quantizer and its GEMM as one call, with one look-up and one workspace."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from narrowgemm_formats import Format
from narrowgemm_reference import Gate

from .._dispatch.program import Program
from .._dispatch.registry import find_layout
from .._dispatch.select import best_offer
from .._dispatch.settings import Settings
from .._tensor.dtypes import FLOATS, check_tensor
from .._tensor.qtensor import QTensor
from .._tensor.transforms import transformed
from ..backend.operands import dense_operand
from ..backend.problems import GemmProblem, Normalization, QuantizeProblem
from . import arguments
from .gemm import GemmCall
from .library import Op, Options, Result, Results
from .matrices import NeedsCopyError, operand_tensors
from .quantize import QuantizeCall, add_quantizer


class LinearOptions(NamedTuple):
    """`activations` of None stay floats, and `out_dtype` defaults to the input's.

    `gate` is `gemm`'s. The rest are `quantize`'s or `gemm`'s by the same names.
    """

    activations: Format | None = None
    rounding: str | None = None
    out_dtype: torch.dtype | None = None
    fast_accum: bool = False
    batch_invariant: bool = False
    hadamard: int | None = None
    gate: Gate | None = None


class ResidualNorm(NamedTuple):
    """The input is added to `residual`, in place, and the sum is RMS-normalized. Its shape may be another."""

    weight: torch.Tensor
    residual: torch.Tensor
    eps: float


class LinearCall(NamedTuple):
    x: torch.Tensor
    w: QTensor
    bias: torch.Tensor | None
    input_scale: torch.Tensor | None
    multiplier: torch.Tensor | None
    options: LinearOptions
    norm: ResidualNorm | None = None

    @staticmethod
    def parse(tensors: Any, options: Options) -> "LinearCall":
        format, *modes = options[3:9]
        chosen = LinearOptions(format and Format.of(format), *modes)
        if gate := options[9:]:
            chosen = chosen._replace(gate=arguments.gate_from(gate))
        x, *parts, bias, input_scale, multiplier = tensors
        return LinearCall(x, arguments.operand_from(parts, options[:3]), bias, input_scale, multiplier, chosen)

    @staticmethod
    def parse_normed(tensors: Any, options: Options) -> "LinearCall":
        *usual, weight, residual = tensors
        return LinearCall.parse(usual, options[:-1])._replace(norm=ResidualNorm(weight, residual, options[-1]))

    def _quantizing(self, format: Format) -> QuantizeCall:
        call = QuantizeCall(self.x, format, multiplier=self.multiplier, hadamard=self.options.hadamard)
        if norm := self.norm:
            residual = norm.residual.view(self.x.shape)
            call = call._replace(residual=residual, norm=Normalization("rms", norm.eps), norm_weight=norm.weight)
        if format.global_scale:
            return call._replace(global_scale=self.input_scale)
        if self.input_scale is None:
            return call._replace(rule=format.scale_rule(self.options.rounding))
        return call._replace(scale=self.input_scale.view(format.plain_scale_shape(self.input_scale.shape, call.shape)))

    def _multiplying(self, a: QTensor | torch.Tensor) -> GemmCall:
        _, _, dtype, fast, invariant, _, gate = self.options
        dtype = dtype or self.x.dtype
        return GemmCall(a, self.w, self.bias, gate=gate, out_dtype=dtype, fast_accum=fast, batch_invariant=invariant)

    def _unwritten_activations(self) -> QTensor | torch.Tensor:
        if self.options.activations is None:
            return self.x
        return self._quantizing(self.options.activations).unwritten(self.x.device)

    def check(self) -> dict[str, Result]:
        check_tensor("x", self.x, FLOATS)
        if self.bias is not None:
            check_tensor("bias", self.bias, FLOATS)
        if self.norm and self.options.activations is None:
            raise ValueError("norm is applied by the quantizer, but activations is None; give a format")
        return self._multiplying(self._unwritten_activations()).check()

    def in_two_calls(self) -> Results:
        if self.options.activations is None:
            return self._multiplying(transformed(self.x, self.multiplier, self.options.hadamard)).run()
        call = self._quantizing(self.options.activations)
        return self._multiplying(call.quantized(call.run())).run()

    def describe(self, program: Program) -> None:
        format, settings = self.options.activations, program.settings
        if format is None and self.multiplier is None and self.options.hadamard is None:
            self._multiplying(self.x).describe(program)
        elif format is None or 0 in (*self.x.shape, *self.w.shape):
            program.detour = LinearCall.in_two_calls
        else:
            try:
                quantizing = self._quantizing(format).problem(settings)
                multiplying = self._multiplying(self._unwritten_activations()).problem(settings)
                self._add_steps(program, *_in_shared_layout(quantizing, multiplying, settings))
            except NeedsCopyError:
                program.detour = LinearCall.in_two_calls
        if program.detour is not None or any(step.converts for step in program.steps):
            program.detour = LinearCall.in_two_calls

    def _add_steps(self, program: Program, quantizing: QuantizeProblem, multiplying: GemmProblem) -> None:
        given = "global_scale" if quantizing.format.global_scale else "scale" if quantizing.static else None
        names = {part: "input_scale" if part == given else f"quantized_{part}" for part in quantizing.out.parts}
        program.temporaries |= {names[part]: view for part, view in quantizing.out.parts.items() if part != given}
        add_quantizer(program, quantizing, x="a", **names)
        reads = dict(zip(operand_tensors("a", "a", multiplying.a), names.values(), strict=True))
        reads |= operand_tensors("w", "w", multiplying.w) | ({} if self.bias is None else {"bias": "bias"})
        program.add(multiplying, reads, {"out": "out"})


def _in_shared_layout(
    quantizing: QuantizeProblem, multiplying: GemmProblem, settings: Settings
) -> tuple[QuantizeProblem, GemmProblem]:
    """With the activations in the GEMM's favourite layout, if the best quantizer writes that directly."""
    format, shape = quantizing.format, multiplying.logical_shape("a")
    if quantizing.static or format.global_scale or quantizing.logical_shape("out") != shape:
        return quantizing, multiplying
    offer = best_offer(multiplying, settings)
    layouts = offer.kernel.layouts_for(multiplying)["a"] if offer else ("plain",)
    layout = next(name for name in layouts if not find_layout(name).rejects(format, shape))
    if layout != "plain":
        a = dense_operand(format, shape, layout)
        shuffling = replace(quantizing, out=a)
        offer = best_offer(shuffling, settings)
        if offer and offer.problem is shuffling:
            return shuffling, replace(multiplying, a=a)
    return quantizing, multiplying


_FORMATS = f"{arguments.operand_schema('w')}, str? activations"
_MODES = "str? rounding, ScalarType? out_dtype, bool fast_accum, bool batch_invariant, int? hadamard"
_TENSORS = ("a", *arguments.part_names("w"), "bias", "input_scale", "multiplier")


def _ops(name: str, options: str) -> tuple[Op, Op]:
    """Without and with a norm."""
    tensors, parse = (*_TENSORS, "norm_weight", "residual"), LinearCall.parse_normed
    normed = Op(f"normed_{name}", tensors, f"{options}, float eps", parse, results=1, overwrites=["residual"])
    return Op(name, _TENSORS, options, LinearCall.parse, results=1), normed


# Each argument costs a compiled call 0.3 µs, and most layers have no norm, no gate and the default modes.
LINEAR, NORMED_LINEAR = _ops("linear", _FORMATS)
FULL_LINEAR, NORMED_FULL_LINEAR = _ops("full_linear", f"{_FORMATS}, {_MODES}, {arguments.GATE_SCHEMA}")


def linear(
    x: torch.Tensor,
    w: QTensor,
    bias: torch.Tensor | None,
    input_scale: torch.Tensor | None,
    multiplier: torch.Tensor | None,
    options: LinearOptions,
    norm: ResidualNorm | None = None,
) -> torch.Tensor:
    """`gemm(quantize(x, ...), w, ...)`. `input_scale` is a static tensor scale, or nvfp4's global scale.

    Autograd does not see it: the caller supplies the gradient.
    """
    format, rounding, out_dtype, fast_accum, batch_invariant, hadamard, gate = options
    if w.hadamard is not None or w.multiplier is not None:
        arguments.check_transforms_agree(hadamard, multiplier is not None, w)
    name = None if format is None else format.name
    tensors = (x, w.data, w.scale, w.zero_point, w.global_scale, bias, input_scale, multiplier)
    flat: Options = (w.format.name, w.layout, w._shape, name)
    op, normed = LINEAR, NORMED_LINEAR
    if rounding or out_dtype or fast_accum or batch_invariant or hadamard is not None or gate is not None:
        flat += (rounding, out_dtype, fast_accum, batch_invariant, hadamard, *arguments.gate_options(gate))
        op, normed = FULL_LINEAR, NORMED_FULL_LINEAR
    if norm is None:
        return op(tensors, flat)[0]
    return normed((*tensors, norm.weight, norm.residual), (*flat, norm.eps))[0]
