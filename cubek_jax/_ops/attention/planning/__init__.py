"""Works out what a blueprint implies for an attention kernel. It imports no JAX."""
