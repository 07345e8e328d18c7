"""The portable quantizers."""
