"""Implements the matmuls on wgmma."""
