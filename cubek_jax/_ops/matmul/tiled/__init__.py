"""The matmul's selector, and what its kernels have in common on every backend."""
