"""GPUs: their architectures, their limits and a cost model. It imports no JAX."""
