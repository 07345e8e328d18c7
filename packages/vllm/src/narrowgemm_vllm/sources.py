"""Where a layer's weight comes from: floats that are quantized here, or another quantizer's checkpoint.

vLLM fuses and shards the checkpoint's tensors into a layer's parameters. A source reads those, under a `stem` that
is "" for a linear layer, and "w13_" or "w2_" for the experts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from narrowgemm import Format, QTensor
from narrowgemm.nn import Scheme
from narrowgemm.nn._weight import quantize_weight
from narrowgemm_formats import INT4_PACKINGS
from narrowgemm_formats.packings import Int4Packing

from .rows import by_row_format, fused, in_blocks


class Loaded(NamedTuple):
    """`input_scale` is the activations' static scale, and `input_multiplier` their smoothing factors."""

    weight: QTensor
    input_scale: torch.Tensor | None = None
    input_multiplier: torch.Tensor | None = None


@dataclass(frozen=True)
class Floats:
    scheme: Scheme

    @property
    def hadamard(self) -> int | None:
        return self.scheme.hadamard

    def read(self, layer: Any, stem: str, widths: Sequence[int], format: Format) -> Loaded:
        """A linear layer's fused parts are quantized apart, as they would be outside vLLM."""
        values, scale = getattr(layer, f"{stem}weight").data, self.scheme.input_scale
        if format == self.scheme.weights and (stem or not format.global_scale):
            weight = quantize_weight(values, self.scheme)
        else:
            parts = [values] if stem else values.split(list(widths))
            weight = in_blocks(fused([quantize_weight(part, self.scheme) for part in parts]), format)
        return Loaded(weight, None if scale is None else values.new_full((1,), scale, dtype=torch.float32))


class Held(NamedTuple):
    """What another quantizer's parameters hold. We lack an activation format of `...`, and a weight format of None."""

    activations: Any
    weights: Any
    packing: Int4Packing | None = None

    @staticmethod
    def integers(bits: int, group: int, symmetric: bool, packing: str, excess: int = 8) -> "Held | None":
        """A `group` of -1 is a whole row."""
        if (bits, symmetric) not in ((4, True), (4, False), (8, True)) or (group != -1 and group % 16):
            return None
        block = (1, None if group == -1 else group)
        format = Format(element=f"int{bits}", scale="float32", block=block, zero_point=not symmetric)
        return Held(None, format, replace(INT4_PACKINGS[packing], excess=excess))

    @property
    def scheme(self) -> Scheme | None:
        if self.weights is None or self.activations is ...:
            return None
        static = self.activations in ("fp8_tensor", "int8_tensor", "nvfp4")
        return Scheme(self.activations, self.weights, input_scale="calibrated" if static else None)


def _signed_codes(words: torch.Tensor, packing: Int4Packing) -> torch.Tensor:
    """[..., N, K] bytes, each with a value's four bits in two's complement."""
    along_n = packing.axis == "N"
    packed = (words.mT if packing.transposed != along_n else words).contiguous().view(torch.uint8)
    nibbles = torch.stack([packed & 15, packed >> 4], -1).view(*packed.shape[:-1], -1, len(packing.order))
    codes = nibbles[..., [packing.order.index(index) for index in range(len(packing.order))]].flatten(-2)
    return (codes.mT if along_n else codes) ^ packing.excess


def _first(layer: Any, stem: str, *names: str) -> tuple[str, torch.Tensor]:
    name = next(name for name in names if getattr(layer, stem + name, None) is not None)
    return name, getattr(layer, stem + name).data


def _multiplier(layer: Any, stem: str, *names: str) -> torch.Tensor:
    """compressed-tensors stores each global scale as a divisor."""
    name, scale = _first(layer, stem, *names)
    if (scale.float() == torch.finfo(torch.float32).min).any():  # vLLM's mark of a scale that was never loaded
        raise ValueError(f"the checkpoint lacks its {name}")
    return 1 / scale.float() if name.endswith("global_scale") else scale.float()


def _for_each_row(scales: torch.Tensor, matrices: Sequence[int], widths: Sequence[int]) -> torch.Tensor:
    """From one for each fused part, or one for all of them."""
    scales = scales.reshape(*matrices, -1, 1).expand(*matrices, len(widths), 1)
    return torch.cat([part.expand(*matrices, n, 1) for part, n in zip(scales.split(1, -2), widths, strict=True)], -2)


@dataclass(frozen=True)
class Foreign:
    """`method` is vLLM's own, which creates the parameters. `packing` is that of integers in 32-bit words."""

    scheme: Scheme
    method: Any
    packing: Int4Packing | None = None
    hadamard: int | None = None

    def read(self, layer: Any, stem: str, widths: Sequence[int], format: Format) -> Loaded:
        held = Format.of(self.scheme.weights)
        data = self._data(_first(layer, stem, "weight_packed", "qweight", "weight")[1], held)
        matrices, shape = data.shape[:-2], (*data.shape[:-1], data.shape[-1] * held.per_byte)
        names, parts = ("weight_scale_inv", "weight_scale", "scales"), {}
        scale = _multiplier(layer, stem, *names) if held.scale == "float32" else _first(layer, stem, *names)[1]
        if held.per_tensor:
            scale, held = _for_each_row(scale, matrices, widths), by_row_format(held)
        elif self.packing is not None and self.packing.transposed:
            scale = scale.mT
        if held.zero_point:
            assert self.packing is not None
            words = _first(layer, stem, "weight_zero_point", "qzeros")[1]
            codes = _signed_codes(words, replace(self.packing, axis="N"))
            parts["zero_point"] = ((codes ^ 8).view(torch.int8) - 8).contiguous()
        if held.global_scale:
            multipliers = _multiplier(layer, stem, "weight_global_scale", "weight_scale_2")
            parts["global_scale"] = _for_each_row(multipliers, matrices, widths)
        weight = QTensor.from_parts(data, scale.reshape(held.scale_shape(shape)).contiguous(), held, **parts)  # type: ignore[arg-type]
        assert weight.format == format
        if self.scheme.input_scale is None:
            return Loaded(weight)
        return Loaded(weight, _multiplier(layer, stem, "input_global_scale", "input_scale").max().reshape(1))

    def _data(self, stored: torch.Tensor, format: Format) -> torch.Tensor:
        if self.packing is None:
            return stored
        if format.element == "int8":  # four to a word along K, each plus 128
            words = stored.mT if self.packing.transposed else stored
            return (words.contiguous().view(torch.uint8) ^ 128).view(torch.int8)
        codes = _signed_codes(stored, self.packing)
        return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()
