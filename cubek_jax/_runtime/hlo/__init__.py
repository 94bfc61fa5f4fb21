"""These passes remove needless copies around the kernels of a lowered module."""
