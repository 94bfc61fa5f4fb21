"""Passes over a lowered module that take out needless copies around kernels."""
