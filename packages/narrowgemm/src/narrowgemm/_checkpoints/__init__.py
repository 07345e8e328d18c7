"""Our own files and other projects' checkpoints. See docs/files.md."""

from .checkpoint import load
from .into_model import load_model
from .native import save

__all__ = ["load", "load_model", "save"]
