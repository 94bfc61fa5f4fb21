"""This package implements `matmul`, `linear`, `einsum` and their relatives."""
