"""Planning in plain Python: nothing here imports JAX."""
