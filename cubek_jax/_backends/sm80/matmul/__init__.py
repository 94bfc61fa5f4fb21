"""The matmuls on `mma.sync`."""
