"""LDS bank conflicts of gfx950's plain reads.

LDS has 64 banks of 4 bytes. A read is served in phases of lanes, and a phase takes as many passes as the most
distinct words that it wants from one bank. The phases were measured on an MI350X, and Triton's swizzling uses them.
"""

import numpy as np

from .arrays import Array

_BANKS = 64
_EVEN_QUADS = np.r_[0:4, 12:16, 20:28]
_ODD_QUADS = np.r_[4:12, 16:20, 28:32]
PHASES = {
    4: np.arange(64).reshape(1, 64),
    8: np.arange(64).reshape(2, 32),
    16: np.array([_EVEN_QUADS, _EVEN_QUADS + 32, _ODD_QUADS, _ODD_QUADS + 32]),
}


def extra_passes(addresses: Array, active: Array | None, size: int) -> int:
    """Summed over the waves of `addresses`, which is [wave, lane]."""
    unit = 4 if (addresses % size).any() else size  # aligned reads conflict in all of their banks or in none
    words = addresses[:, :, None] // unit + np.arange(size // unit)
    if active is not None:
        words = np.where(active[:, :, None], words, -1)
    words = np.sort(words[:, PHASES[size]].reshape(len(words) * len(PHASES[size]), -1), axis=1)
    phase, position = np.nonzero(np.diff(words, axis=1, prepend=-1))
    banks = _BANKS * 4 // unit
    demand = np.bincount(phase * banks + words[phase, position] % banks, minlength=len(words) * banks)
    return int(np.maximum(demand.reshape(-1, banks).max(axis=1) - 1, 0).sum())
