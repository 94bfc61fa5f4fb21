"""What a blueprint implies for an attention kernel. It imports no JAX."""
