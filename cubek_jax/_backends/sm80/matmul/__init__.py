"""Implements the matmuls on `mma.sync`."""
