"""Tuned Gluon kernels, in one subpackage per architecture."""
