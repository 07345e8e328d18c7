"""What every registered GEMM kernel must get right, whoever wrote it. A new kernel is covered by being registered."""
