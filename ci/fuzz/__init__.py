"""Fuzzing of every registered kernel, on a card or in the emulator. See docs/testing.md."""

from .cases import GemmCase, QuantizeCase, Stored
from .checking import reproduce

__all__ = ["GemmCase", "QuantizeCase", "Stored", "reproduce"]
