"""The prepared MXFP4 weight. `mxfp4_expand` is its reader on the device.

Hopper has no fp4 matrix instruction, but an e2m1 value times 2^0 to 2^11 is exactly an e4m3. So each
scale is split into a base for its row and an offset for its block, and the kernels expand weights to
fp8 in registers. Both tensors are strips of 64 rows, and a strip is a run of steps of 128 along K.

    data    [strip][step][row][quad][block]  a word: the 8 weights that one thread feeds to one wgmma
    scale   [strip][step][row][block]        a byte: the offset; then one more step of float32 row factors
"""

from collections.abc import Sequence

import torch

from narrowgemm_formats import DoesNotFitError, Format, Layout, Tiling, ceil_div

STRIP = 64
STEP = 128
STEP_WORDS = STRIP * STEP // 8

_WINDOW = 12
_TABLE_EXPONENT = 5  # offset 0 expands a weight to its value times 2^-5
_BASES = (32, 208)  # a row factor in this range keeps its product with any sum of fp8 products a normal float32
_NAN = 255

# Within a step, byte = block * 16 + half * 8 + quad * 2 + pair; a word holds both halves of one quad.
_DATA = Tiling(rows=(STRIP,), columns=(4, 2, 4, 2), order=(0, 3, 1, 2, 4))
_OFFSETS = Tiling(rows=(STRIP,), columns=(4,), order=(0, 1))

# Nibble i keeps its magnitude, but its sign moves to where one mask, or a shift and a mask, finds it.
_SIGN_HOMES = (1, 3, 5, 7, 0, 2, 4, 6)


def _move_signs(data: torch.Tensor, sources: Sequence[int], homes: Sequence[int]) -> torch.Tensor:
    words = data.contiguous().view(torch.int32)
    moved = words & 0x77777777
    for source, home in zip(sources, homes, strict=True):
        moved |= ((words >> (4 * source + 3)) & 1) << (4 * home + 3)
    return moved.view(torch.uint8)


def _row_bases(data: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Each row's least scale code. An all-zero block expands to zeros under any offset, so it has no say."""
    padded = torch.nn.functional.pad(data, (0, 16 * scale.shape[1] - data.shape[1]))
    counts = (padded & 0x77).reshape(*scale.shape, 16).any(-1).bool() | (scale == _NAN)
    least = torch.where(counts, scale, _NAN).amin(1).int()
    greatest = torch.where(counts, scale, 0).amax(1).int()
    bases = torch.where(counts.any(1), least, 127)
    misfits = ((greatest - bases >= _WINDOW) | (bases < _BASES[0]) | (bases > _BASES[1])).nonzero()
    if len(misfits):
        row = int(misfits[0])
        raise DoesNotFitError(
            f"row {row} has scale codes from {int(least[row])} to {int(greatest[row])}; the layout holds "
            f"{_WINDOW} consecutive codes in a row, the least between {_BASES[0]} and {_BASES[1]}"
        )
    return bases


class Mxfp4Strips(Layout):
    name = "sm90_mxfp4"

    def rejects(self, format: Format, shape: Sequence[int]) -> str | None:
        if format != "mxfp4" or len(shape) < 2 or 0 in shape or any(size != 1 for size in shape[:-2]):
            return "it holds one mxfp4 matrix that is not empty"
        return None

    def stored_shapes(self, format: Format, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        strips, steps = ceil_div(shape[-2], STRIP), ceil_div(shape[-1], STEP)
        return (*shape[:-2], strips, 4 * steps * STEP_WORDS), (*shape[:-2], strips, 4 * (steps + 1) * STRIP)

    def pack(
        self, data: torch.Tensor, scale: torch.Tensor, format: Format, shape: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        data_shape, scale_shape = self.stored_shapes(format, shape)
        data, scale, strips = data.flatten(0, -2), scale.flatten(0, -2), data_shape[-2]
        bases = _row_bases(data, scale)
        offsets = _OFFSETS.shuffle(scale - bases.to(torch.uint8)[:, None]).reshape(strips, -1)
        factors = torch.nn.functional.pad((bases + _TABLE_EXPONENT) << 23, (0, -len(bases) % STRIP))
        words = _move_signs(_DATA.shuffle(data), range(8), _SIGN_HOMES)
        scales = torch.cat([offsets, factors.view(strips, STRIP).view(torch.uint8)], dim=1)
        return words.view(data_shape), scales.view(scale_shape)

    def unpack(
        self, data: torch.Tensor, scale: torch.Tensor, format: Format, shape: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        data_shape, scale_shape = format.data_shape(shape), format.scale_shape(shape)
        padded_rows = data.shape[-2] * STRIP
        data = _DATA.unshuffle(_move_signs(data, _SIGN_HOMES, range(8)).view(padded_rows, -1), data_shape)
        offsets = _OFFSETS.unshuffle(scale[..., : -4 * STRIP].reshape(padded_rows, -1), scale_shape)
        factors = scale[..., -4 * STRIP :].reshape(-1).view(torch.int32)[: shape[-2]]
        bases = ((factors >> 23) - _TABLE_EXPONENT).to(torch.uint8)
        return data.reshape(data_shape), (offsets + bases[:, None]).view(scale_shape)
