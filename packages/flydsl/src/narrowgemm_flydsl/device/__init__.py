"""Device code that both architectures share. It is plain Python that runs while FlyDSL traces a kernel."""
