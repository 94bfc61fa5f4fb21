"""Problems, signatures, strategies, plans and validation. It imports no JAX."""
