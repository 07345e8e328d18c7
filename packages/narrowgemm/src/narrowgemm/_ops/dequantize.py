"""`dequantize`."""

from typing import NamedTuple

import torch

from .._dispatch.program import Program
from .._tensor.dequantize import decode
from .._tensor.dtypes import FLOATS, either
from .._tensor.qtensor import QTensor, unwrapped
from . import arguments
from .autograd import recorded, without_gradient
from .library import Op, Options, Result, Tensors

_DTYPES = (*FLOATS, torch.float64)


class _DequantizeCall(NamedTuple):
    q: QTensor
    dtype: torch.dtype

    @staticmethod
    def parse(tensors: Tensors, options: Options) -> "_DequantizeCall":
        return _DequantizeCall(arguments.operand_from(tensors, options[:3]), options[3])

    def check(self) -> dict[str, Result]:
        return {"values": Result(tuple(self.q.shape), self.dtype)}

    def describe(self, program: Program) -> None:
        program.detour = lambda call: (decode(*call),)


_OPTIONS = f"{arguments.operand_schema('q')}, ScalarType dtype"
DEQUANTIZE = Op("dequantize", arguments.part_names("q"), _OPTIONS, _DequantizeCall.parse, results=1)


def dequantize(q: QTensor | torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The values that `q` stands for. A quantized layer's weight stands for the float one, with no transform."""
    if dtype not in _DTYPES:
        raise TypeError(f"dtype is {dtype!r}; use {either(_DTYPES)}")
    held = unwrapped(q)
    if not isinstance(held, QTensor):
        raise TypeError(f"q is a {type(q).__name__}; use a QTensor")
    if held is not q and (held.multiplier is not None or held.hadamard is not None or q.is_transposed):  # type: ignore[union-attr]
        undone: torch.Tensor = q.dequantize(dtype)  # type: ignore[union-attr, call-arg]
        return undone
    (values,) = DEQUANTIZE(arguments.parts_of(held), (*arguments.options_of(held), dtype))
    return without_gradient("quantize", values, recorded(held))
