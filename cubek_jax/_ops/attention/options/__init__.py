"""This package defines masks, windows, dropout and KV caches, for kernels and plain JAX alike."""
