"""What the gfx950 and gfx1250 kernels share: everything but their main loops."""
