"""Holds the parts of a matmul that suit any architecture."""
