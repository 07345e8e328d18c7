"""Timing kernels at shapes that people name: what `narrowgemm tune`, `narrowgemm bench` and the gates share."""
