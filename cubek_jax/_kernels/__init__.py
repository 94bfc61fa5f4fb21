"""Holds the parts that kernels are built from."""
