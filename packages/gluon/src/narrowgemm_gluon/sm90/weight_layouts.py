"""Prepared 4-bit weights. `kernels.dequant` reads them on the device.

Hopper has no 4-bit matrix instruction, so kernels dequantize weights in registers. The data is strips of 64 rows, cut
into halves of a packing unit of 128 along K. Each word holds the 8 weights of a block of 32 that one thread of a quad
feeds to wgmma:

    data    [strip][half unit][row][thread][block]

MXFP4's scales are each split into a base for the row, applied in the epilogue, and an offset for the block, which
dequantization folds in exactly:

    scale   [unit][row][block] offset bytes, then [row] float32 factors
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from narrowgemm_formats import DoesNotFitError, Format, Layout, Tiling, ceil_div

STRIP_ROWS = 64
PACKED_K = 128  # the packing unit
_HALF_UNIT_BYTES = STRIP_ROWS * PACKED_K // 4

_NAN = 255

# A thread's weights are 4 in every 16 along K for an 8-bit wgmma, and 2 in every 8 for a 16-bit one.
_FOR_8_BITS = Tiling(rows=(STRIP_ROWS,), columns=(2, 2, 4, 2), order=(0, 3, 1, 2, 4))
_FOR_16_BITS = Tiling(rows=(STRIP_ROWS,), columns=(2, 4, 4), order=(0, 3, 1, 2))

# Where each of a word's 32 bits goes, so that dequantization finds it with the fewest shifts and masks.
_UNMOVED = tuple(range(32))
_SIGNS_IN_BYTE_ORDER = tuple(bit if bit % 4 < 3 else bit // 4 % 4 * 8 + 7 - bit // 16 * 4 for bit in range(32))
_PAIRS_IN_HALVES = tuple(bit // 8 * 4 + bit % 4 + bit // 4 % 2 * 16 for bit in range(32))
_BF16_FIELDS = tuple(
    16 * half + bit
    for fields in ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 13), (9, 10, 11, 14))
    for half in (0, 1)
    for bit in fields
)


def _move_bits(data: torch.Tensor, sources: Sequence[int], homes: Sequence[int]) -> torch.Tensor:
    masks: dict[int, int] = defaultdict(int)
    for source, home in zip(sources, homes, strict=True):
        masks[home - source] |= -(1 << 31) if home == 31 else 1 << home
    words = data.reshape(-1).view(torch.int32)
    moved = torch.zeros_like(words)
    for distance, mask in masks.items():
        moved |= (words << distance if distance >= 0 else words >> -distance) & mask
    return moved.view(torch.uint8).view(data.shape)


@dataclass(frozen=True)
class Int4Strips(Layout):
    """The scales stay as they are."""

    name: str
    tiling: Tiling
    homes: tuple[int, ...]

    def holds(self, format: Format) -> bool:
        return format.element == "int4"

    def rejects(self, format: Format, shape: Sequence[int]) -> str | None:
        return None if self.holds(format) and len(shape) > 1 and 0 not in shape else "it holds another kind of weight"

    def stored_shapes(self, format: Format, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        return (
            *shape[:-2],
            ceil_div(shape[-2], STRIP_ROWS),
            ceil_div(2 * shape[-1], PACKED_K) * _HALF_UNIT_BYTES,
        ), None

    def pack(
        self, data: torch.Tensor, scale: torch.Tensor, format: Format, shape: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return _move_bits(self.tiling.shuffle(data), _UNMOVED, self.homes).view(
            self.stored_shapes(format, shape)[0]
        ), scale

    def unpack(
        self, data: torch.Tensor, scale: torch.Tensor, format: Format, shape: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        plain = format.data_shape(shape)
        tiles = _move_bits(data, self.homes, _UNMOVED).view(self.tiling.stored_shape(plain))
        return self.tiling.unshuffle(tiles, plain), scale


@dataclass(frozen=True)
class Mxfp4Strips(Int4Strips):
    """For dequantization through an e4m3 table, which holds an e2m1 value times 2^-5 to 2^6.

    A stored offset is the scale code less the row's base, and the row's factor is 2^(base + `factor_bias`).
    """

    factor_bias = 5 - 127

    def holds(self, format: Format) -> bool:
        return format == "mxfp4"

    def bases(
        self, least: torch.Tensor, greatest: torch.Tensor, top: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's base and whether it fits, from the codes of its nonzero blocks and the top of all."""
        bases = torch.where(least <= greatest, least, 127)
        return bases, (greatest - bases < 12) & (bases + self.factor_bias <= 127) & (greatest != _NAN)

    def stored_shapes(self, format: Format, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        scale = (*shape[:-2], ceil_div(shape[-1], PACKED_K) + 1, 4 * STRIP_ROWS * ceil_div(shape[-2], STRIP_ROWS))
        return super().stored_shapes(format, shape)[0], scale

    def pack(
        self, data: torch.Tensor, scale: torch.Tensor, format: Format, shape: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        pad, spare_rows = torch.nn.functional.pad, -shape[-2] % STRIP_ROWS
        magnitudes = pad(data & 0x77, (0, 16 * scale.shape[-1] - data.shape[-1])).reshape(*scale.shape, 16)
        counts = (magnitudes.amax(-1) > 0) | (scale == _NAN)  # zeros stay zeros under any finite offset
        least, greatest = torch.where(counts, scale, _NAN).amin(-1).int(), torch.where(counts, scale, 0).amax(-1).int()
        bases, fits = self.bases(least, greatest, scale.amax(-1).int())
        if not fits.all():
            row = int((~fits).flatten().nonzero()[0])
            codes = f"{int(least.flatten()[row])} to {int(greatest.flatten()[row])}"
            raise DoesNotFitError(f"row {row} has scale codes from {codes}, which layout {self.name!r} cannot hold")
        offsets = pad((scale - bases[..., None]).to(torch.uint8), (0, -scale.shape[-1] % 4, 0, spare_rows))
        factors = pad((bases + self.factor_bias + 127) << 23, (0, spare_rows))
        words = torch.cat([offsets.contiguous().view(torch.int32), factors[..., None]], dim=-1)
        return super().pack(data, scale, format, shape)[0], _transposed_bytes(words)

    def unpack(
        self, data: torch.Tensor, scale: torch.Tensor, format: Format, shape: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        words = scale.view(torch.int32)[..., : shape[-2]]
        bases = (words[..., -1, :] >> 23) - 127 - self.factor_bias
        offsets = _transposed_bytes(words[..., :-1, :])[..., : format.scale_shape(shape)[-1]]
        return super().unpack(data, scale, format, shape)[0], (offsets + bases[..., None]).to(torch.uint8)


def _transposed_bytes(words: torch.Tensor) -> torch.Tensor:
    return words.mT.clone(memory_format=torch.contiguous_format).view(torch.uint8)


@dataclass(frozen=True)
class WideMxfp4Strips(Mxfp4Strips):
    """For dequantization to bf16, where the offset is the exponent field of a multiplier of the value times 2^-126.

    Scales up to 2 fit that field as they are. A row with larger ones moves the excess into its factor.
    """

    factor_bias = 126

    def bases(
        self, least: torch.Tensor, greatest: torch.Tensor, top: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        excess = (top - 128).clamp(min=0)
        return excess - self.factor_bias, (least >= excess) & (top != _NAN)


MXFP4_FOR_FP8 = Mxfp4Strips("sm90_mxfp4_fp8", _FOR_8_BITS, _SIGNS_IN_BYTE_ORDER)
MXFP4_FOR_FP16 = Mxfp4Strips("sm90_mxfp4_fp16", _FOR_16_BITS, _SIGNS_IN_BYTE_ORDER)
MXFP4_FOR_BF16 = WideMxfp4Strips("sm90_mxfp4_bf16", _FOR_16_BITS, _BF16_FIELDS)
INT4_FOR_FP8 = Int4Strips("sm90_int4_fp8", _FOR_8_BITS, _UNMOVED)
INT4_FOR_16_BITS = Int4Strips("sm90_int4_16bit", _FOR_16_BITS, _PAIRS_IN_HALVES)

LAYOUTS = (MXFP4_FOR_FP8, MXFP4_FOR_FP16, MXFP4_FOR_BF16, INT4_FOR_FP8, INT4_FOR_16_BITS)
