"""What attention's derivatives do around the kernels."""
