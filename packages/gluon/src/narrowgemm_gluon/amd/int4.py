"""Device code that upcasts int4 to e4m3, in which every value from -8 to 7 is exact, a word at a time."""

import numpy as np
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgemm_formats import ELEMENTS

from .compiler import pick_bytes


def _table(first: int, inverted: tuple[int, ...]) -> gl.constexpr:
    """The codes of eight values from `first` on, as a high and a low word."""
    codes = ELEMENTS["e4m3fn"].encode(np.arange(first, first + 8))
    codes[list(inverted)] ^= 0xFF
    return gl.constexpr(tuple(codes.view("<i4").tolist()[::-1]))


# A selector past a table gives 0x00 or 0xFF: 8 to 11 spread the signs of entries 1, 3, 5 and 7, 12 gives 0x00 and
# the rest 0xFF. Where the other table so gives 0xFF, an entry is stored inverted.
_FROM_ZERO = _table(0, inverted=(0, 5, 6, 7))
_FROM_MINUS_EIGHT = _table(-8, inverted=(2, 3, 5, 6, 7))


@gluon.jit
def _look_up(nibbles: gl.tensor) -> gl.tensor:
    """The e4m3 code for the low nibble of each byte."""
    nibbles &= 0x0F0F0F0F
    return pick_bytes(_FROM_ZERO[0], _FROM_ZERO[1], nibbles) ^ pick_bytes(
        _FROM_MINUS_EIGHT[0], _FROM_MINUS_EIGHT[1], nibbles ^ 0x08080808
    )


@gluon.jit
def int4_to_e4m3(words: gl.tensor) -> gl.tensor:
    """int32 [rows, K / 8] to uint8 [rows, K]."""
    odd = words >> 4
    codes = gl.join(_look_up(pick_bytes(odd, words, 0x05010400)), _look_up(pick_bytes(odd, words, 0x07030602)))
    codes = gl.join(gl.join(codes, codes >> 16), gl.join(codes >> 8, codes >> 24))
    return codes.to(gl.uint8).reshape(words.shape[0], 8 * words.shape[1])
