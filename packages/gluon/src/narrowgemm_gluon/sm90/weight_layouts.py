"""Prepared 4-bit weights. `kernels.dequant` reads them on the device.

Hopper has no 4-bit matrix instruction, so kernels dequantize weights in registers. The data is strips of 64 rows, cut
into halves of a packing unit of 128 along K. Each word holds the 8 weights of a block of 32 that one thread of a quad
feeds to wgmma:

    data    [strip][half unit][row][thread][block]

Scales that TMA loads with the data have the rows innermost. MXFP4's are each split into a base for the row, applied in
the epilogue, and an offset for the block, which dequantization folds in exactly:

    MXFP4           [unit][row][block] offset bytes, then [row] float32 factors
    NVFP4           [half unit][row][block of 16] bytes
    grouped int4    [group][row]
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from narrowgemm_formats import DoesNotFitError, Format, Layout, Tiling, ceil_div

STRIP_ROWS = 64
PACKED_K = 128  # the packing unit
_HALF_UNIT_BYTES = STRIP_ROWS * PACKED_K // 4

NVFP4_SHIFT = 2.0**7  # the most by which float16 lets an e4m3 scale be multiplied

_NAN = 255
_E4M3_NAN = 0x7F

# A thread's weights are 4 in every 16 along K for an 8-bit wgmma, and 2 in every 8 for a 16-bit one.
_FOR_8_BITS = Tiling(rows=(STRIP_ROWS,), columns=(2, 2, 4, 2), order=(0, 3, 1, 2, 4))
_FOR_16_BITS = Tiling(rows=(STRIP_ROWS,), columns=(2, 4, 4), order=(0, 3, 1, 2))

# Where each of a word's 32 bits goes, so that dequantization finds it with the fewest shifts and masks.
_UNMOVED = tuple(range(32))
_SIGNS_IN_BYTE_ORDER = tuple(bit if bit % 4 < 3 else bit // 4 % 4 * 8 + 7 - bit // 16 * 4 for bit in range(32))
_PAIRS_IN_HALVES = tuple(bit // 8 * 4 + bit % 4 + bit // 4 % 2 * 16 for bit in range(32))
_BF16_FIELDS, _FP16_FIELDS = (
    tuple(16 * half + bit for fields in pairs for half in (0, 1) for bit in fields)
    for pairs in (
        ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 13), (9, 10, 11, 14)),
        ((9, 10, 11, 15), (6, 7, 8, 12), (3, 4, 5, 13), (0, 1, 2, 14)),
    )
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


def _padded_rows(shape: Sequence[int]) -> int:
    return STRIP_ROWS * ceil_div(shape[-2], STRIP_ROWS)


def _transposed_bytes(entries: torch.Tensor) -> torch.Tensor:
    return entries.mT.clone(memory_format=torch.contiguous_format).view(torch.uint8)


@dataclass(frozen=True)
class GroupedInt4Strips(Int4Strips):
    """A K tile has up to four scales for each row, too many for threads to load, so they are laid out for TMA."""

    def holds(self, format: Format) -> bool:
        return format.element == "int4" and format.block in ((1, 32), (1, 64))

    def stored_shapes(self, format: Format, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        return super().stored_shapes(format, shape)[0], (
            *shape[:-2],
            format.scale_shape(shape)[-1],
            _padded_rows(shape),
        )

    def pack(
        self, data: torch.Tensor, scale: torch.Tensor, format: Format, shape: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        entries = torch.nn.functional.pad(scale, (0, 0, 0, -shape[-2] % STRIP_ROWS))
        return super().pack(data, scale, format, shape)[0], entries.mT.contiguous()

    def unpack(
        self, data: torch.Tensor, scale: torch.Tensor, format: Format, shape: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return super().unpack(data, scale, format, shape)[0], scale[..., : shape[-2]].mT.contiguous()


@dataclass(frozen=True)
class Nvfp4Strips(Int4Strips):
    """A scale's byte is the exponent and top three fraction bits of `scale * NVFP4_SHIFT` as a float16.

    Unlike e4m3, that has no subnormals, so a shift makes a multiplier of it. It has no sign and no NaN.
    """

    def holds(self, format: Format) -> bool:
        return format == "nvfp4"

    def stored_shapes(self, format: Format, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        scale = (*shape[:-2], ceil_div(2 * shape[-1], PACKED_K), 4 * _padded_rows(shape))
        return super().stored_shapes(format, shape)[0], scale

    def pack(
        self, data: torch.Tensor, scale: torch.Tensor, format: Format, shape: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if (misfits := (scale >= _E4M3_NAN).any(-1)).any():
            row = int(misfits.flatten().nonzero()[0])
            raise DoesNotFitError(f"row {row} has a negative or NaN scale, which layout {self.name!r} cannot hold")
        shifted = scale.view(torch.float8_e4m3fn).to(torch.float16) * NVFP4_SHIFT
        codes = (shifted.view(torch.int16) >> 7).to(torch.uint8)
        codes = torch.nn.functional.pad(codes, (0, -scale.shape[-1] % 4, 0, -shape[-2] % STRIP_ROWS))
        words = codes.reshape(-1).view(torch.int32).view(*codes.shape[:-1], -1)
        return super().pack(data, scale, format, shape)[0], _transposed_bytes(words)

    def unpack(
        self, data: torch.Tensor, scale: torch.Tensor, format: Format, shape: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        codes = _transposed_bytes(scale.view(torch.int32)[..., : shape[-2]])[..., : format.scale_shape(shape)[-1]]
        values = (codes.to(torch.int16) << 7).view(torch.float16) / NVFP4_SHIFT
        return super().unpack(data, scale, format, shape)[0], values.to(torch.float8_e4m3fn).view(torch.uint8)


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
        scale = (*shape[:-2], ceil_div(shape[-1], PACKED_K) + 1, 4 * _padded_rows(shape))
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
GROUPED_INT4_FOR_FP8 = GroupedInt4Strips("sm90_int4_grouped_fp8", _FOR_8_BITS, _UNMOVED)
GROUPED_INT4_FOR_16_BITS = GroupedInt4Strips("sm90_int4_grouped_16bit", _FOR_16_BITS, _PAIRS_IN_HALVES)
NVFP4_FOR_BF16 = Nvfp4Strips("sm90_nvfp4_bf16", _FOR_16_BITS, _BF16_FIELDS)
NVFP4_FOR_FP16 = Nvfp4Strips("sm90_nvfp4_fp16", _FOR_16_BITS, _FP16_FIELDS)

GROUPED_INT4 = (GROUPED_INT4_FOR_FP8.name, GROUPED_INT4_FOR_16_BITS.name)
LAYOUTS = (
    *(MXFP4_FOR_FP8, MXFP4_FOR_FP16, MXFP4_FOR_BF16, NVFP4_FOR_BF16, NVFP4_FOR_FP16),
    *(INT4_FOR_FP8, INT4_FOR_16_BITS, GROUPED_INT4_FOR_FP8, GROUPED_INT4_FOR_16_BITS),
)
