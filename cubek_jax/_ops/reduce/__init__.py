"""This package implements the reductions, from `sum` to `logsumexp`."""
