"""What the hardware and the compiler ask of every AMD kernel here."""

from narrowgemm.backend import View

LANES = {"gfx950": 64, "gfx1250": 32}
LDS_BYTES = {"gfx950": 160 << 10, "gfx1250": 320 << 10}
OLDEST_TRITON = "3.8.0"
OPTIONS = {"enable_fp_fusion": False}  # so that every tile and epilogue rounds alike
WORD = 4  # bytes: the narrowest load that goes straight to LDS
CHUNK = 16  # bytes: the widest
LONGEST_OFFSET = 1 << 31  # bytes that a buffer instruction reaches from its base
LONGEST_STRIDE = 1 << 22  # bytes: a tile is up to 256 by 256, and is addressed from its origin


def within_reach(view: View) -> bool:
    """Whether buffer instructions can address any tile of these matrices from its origin."""
    return max(view.strides[1:]) * view.dtype.itemsize < LONGEST_STRIDE
