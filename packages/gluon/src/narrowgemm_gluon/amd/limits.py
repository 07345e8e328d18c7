"""What the hardware and the compiler ask of every AMD kernel here."""

from narrowgemm.backend import View

LANES = {"gfx950": 64, "gfx1250": 32}
OLDEST_TRITON = "3.9.0"
OPTIONS = {"enable_fp_fusion": False}  # so that every tile and epilogue rounds alike
LONGEST_STRIDE = 1 << 22  # bytes: a tile is up to 256 by 256, and offsets from its corner have 31 bits


def within_reach(view: View) -> bool:
    """Whether buffer instructions can address any tile of these matrices from its corner."""
    return max(view.strides[1:]) * view.dtype.itemsize < LONGEST_STRIDE
