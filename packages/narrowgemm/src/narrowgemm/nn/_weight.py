"""Between a layer's float weight and the QTensor that it stores: the transforms, the quantizer and the layout."""

from dataclasses import dataclass, replace

import torch

from narrowgemm_formats import Format
from narrowgemm_reference import Gate

from .._ops.dequantize import dequantize
from .._ops.prepare import prepare
from .._ops.quantize import quantize
from .._tensor.dtypes import as_bytes
from .._tensor.qtensor import QTensor
from .._tensor.transforms import rotated, transformed
from ._scheme import Scheme


@dataclass(frozen=True)
class Recipe:
    """What a weight must know, beyond its QTensor, to be read, quantized and prepared again.

    With `transposed`, it stands for `[..., K, N]`, as the float parameter that it replaced was.
    """

    activations: Format | None
    rounding: str | None = None
    gate: Gate | None = None
    transposed: bool = False

    def oriented(self, values: torch.Tensor) -> torch.Tensor:
        """From the parameter's orientation to the QTensor's, or back."""
        return values.mT if self.transposed else values

    def prepared(self, q: QTensor, dtype: torch.dtype) -> QTensor:
        if q.data.is_meta:
            return q
        return prepare(q, activations=self.activations or dtype, gate=self.gate, grouped=len(q.shape) == 3)


def encoded(
    values: torch.Tensor, format: Format, rounding: str | None, multiplier: torch.Tensor | None, hadamard: int | None
) -> QTensor:
    """Each matrix of a stack is quantized on its own, so that no expert's scale depends on another's."""
    values = values.detach()
    if multiplier is not None or hadamard is not None:
        values = transformed(values.float(), multiplier, hadamard)
    if values.ndim == 2 or not (format.per_tensor or format.global_scale):
        return replace(quantize(values, format, rounding=rounding), multiplier=multiplier, hadamard=hadamard)
    matrices = [quantize(matrix, format, rounding=rounding).parts for matrix in values]
    parts = {
        name: torch.stack([as_bytes(torch.atleast_2d(matrix[name])) for matrix in matrices]).view(first.dtype)
        for name, first in matrices[0].items()
    }
    return QTensor(format=format, multiplier=multiplier, hadamard=hadamard, **parts)  # type: ignore[arg-type]


def quantize_weight(values: torch.Tensor, scheme: Scheme, multiplier: torch.Tensor | None = None) -> QTensor:
    """Float `[..., N, K]` as `scheme` stores it. `multiplier` is the smoothing factor that calibration found."""
    return encoded(values, Format.of(scheme.weights), scheme.weight_rounding, multiplier, scheme.hadamard)


def decoded(q: QTensor, dtype: torch.dtype) -> torch.Tensor:
    """The float weight, with its transforms undone."""
    if q.multiplier is None and q.hadamard is None:
        return dequantize(q, dtype)
    values = dequantize(q, torch.promote_types(dtype, torch.float32))
    values = values if q.hadamard is None else rotated(values, q.hadamard)
    return (values if q.multiplier is None else values / q.multiplier).to(dtype)


def alike(q: QTensor, other: QTensor) -> bool:
    """Whether the two have one format, shape and set of transforms, so that either can take the other's place."""
    if (q.format, q.shape, q.hadamard) != (other.format, other.shape, other.hadamard):
        return False
    if q.multiplier is None or other.multiplier is None:
        return q.multiplier is other.multiplier
    return q.data.is_meta or other.data.is_meta or torch.equal(q.multiplier.to(other.device), other.multiplier)
