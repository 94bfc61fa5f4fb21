"""`linear` with a `weight_scale`."""
