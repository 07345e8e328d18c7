"""Our Hopper kernels beside those that serving engines run. `python -m benchmarks.hopper` writes the reports."""
