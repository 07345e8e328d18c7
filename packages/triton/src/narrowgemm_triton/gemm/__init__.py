"""The general GEMM."""
