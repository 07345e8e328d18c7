"""Faults that other quantized GEMM libraries have shipped, each as a test with its right value.

README.md lists them.
"""
