"""The gfx950 main loop: activations through LDS, weights straight to registers, the scaled MFMA."""
