"""This package holds the work that attention's derivatives do outside the kernels."""
