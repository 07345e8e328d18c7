"""Device functions that the Triton and Gluon kernels share."""
