"""Matmul on Hopper."""
