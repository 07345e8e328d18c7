"""Fuzzing of every registered kernel, on a GPU or in the emulator. See docs/testing.md."""

from .checking import reproduce
from .kinds import CombineCase, GemmCase, LayerCase, QuantizeCase, RouteCase
from .operands import Stored

__all__ = ["CombineCase", "GemmCase", "LayerCase", "QuantizeCase", "RouteCase", "Stored", "reproduce"]
