"""Kernels for gfx950 (CDNA 4)."""
