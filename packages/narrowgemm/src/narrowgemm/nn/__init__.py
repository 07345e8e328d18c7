"""Quantized layers for PyTorch models. See docs/models.md."""

from ._experts import Experts
from ._linear import Linear
from ._parallel import ColumnParallelLinear, RowParallelLinear
from ._scheme import Scheme

__all__ = ["ColumnParallelLinear", "Experts", "Linear", "RowParallelLinear", "Scheme"]
