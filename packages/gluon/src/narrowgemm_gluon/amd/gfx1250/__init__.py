"""Kernels for gfx1250."""
