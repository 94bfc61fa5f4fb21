"""`ragged_dot`."""
