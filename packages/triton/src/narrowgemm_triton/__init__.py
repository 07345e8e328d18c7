"""Portable Triton kernels for every format, and the launcher that Gluon kernels share."""
