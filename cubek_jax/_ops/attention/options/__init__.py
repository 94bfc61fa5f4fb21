"""What masks, windows, dropout and KV caches mean, in kernels and in plain JAX alike."""
