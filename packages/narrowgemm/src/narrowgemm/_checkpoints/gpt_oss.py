"""gpt-oss's MXFP4 experts, which are recognized by their tensors' names."""

import re

from .._tensor.qtensor import QTensor
from .shards import Shards

_PART = re.compile(r"(.+)([._])(blocks|scales)")


def expert_parts(shards: Shards) -> dict[str, tuple[str, str]]:
    """For each stack of experts, the names that its blocks and its scales should have."""
    found = [_PART.fullmatch(name) for name, header in shards.headers.items() if header.dtype == "U8"]
    return {part[1]: (f"{part[1]}{part[2]}blocks", f"{part[1]}{part[2]}scales") for part in found if part}


def read_experts(shards: Shards, blocks: str, scales: str) -> QTensor:
    """`[E, N, K]`."""
    for name in (blocks, scales):
        if name not in shards.headers:
            raise ValueError(f"{name!r} is missing")
    shape, scale_shape = shards.headers[blocks].shape, shards.headers[scales].shape
    if len(shape) < 3 or shape != (*scale_shape, 16):
        raise ValueError(
            f"its blocks have shape {list(shape)} and its scales {list(scale_shape)}; "
            "they should be [E, N, K/32, 16] and [E, N, K/32]"
        )
    return QTensor.from_parts(shards.read(blocks).flatten(-2), shards.read(scales), "mxfp4")
