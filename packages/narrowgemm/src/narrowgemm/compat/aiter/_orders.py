"""AITER's tensors look the same in any order of their bytes, so the order of those that we make is remembered.

It is kept by storage, so that it holds for every view, `Parameter` and `.data` of the tensor.
"""

from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

PLAIN = "not shuffled"
TILES = {(16, 16): "from shuffle_weight, in tiles of (16, 16)", (32, 16): "from shuffle_weight, in tiles of (32, 16)"}
SCALE_TILES = {"gfx950": "in shuffle_scale's order", "gfx1250": "in gfx1250's order of scales"}
TRANSPOSED = "transposed, as by transpose_scale=True"

_orders: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()
_sources: WeakSet[torch.UntypedStorage] = WeakSet()


def marked(tensor: Tensor, order: str) -> Tensor:
    if not torch.compiler.is_compiling():
        _orders[tensor.untyped_storage()] = order
    return tensor


def note_shuffled_from(tensor: Tensor) -> None:
    """Callers often copy a shuffled weight back over its source, whose order is then no longer known."""
    if not torch.compiler.is_compiling():
        _sources.add(tensor.untyped_storage())


def check_order(name: str, tensor: Tensor, order: str, *, of_weight: bool = False) -> None:
    """Raises if the tensor is known to be in another order."""
    known = None if torch.compiler.is_compiling() else _orders.get(tensor.untyped_storage())
    if known is None and order == PLAIN and getattr(tensor, "is_shuffled", False):  # AITER's own mark
        known = "from shuffle_weight"
    if known not in (None, order) and not (of_weight and known == PLAIN and tensor.untyped_storage() in _sources):
        raise ValueError(
            f"{name} is {known}, but this call reads one that is {order} (if you have rewritten it so, pass a clone)"
        )
