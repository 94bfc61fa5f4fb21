"""Parts of the memory-bound kernels that fold or normalise rows."""
