"""Quantized tensors: their parts, layouts and shards."""
