"""The matmuls on wgmma."""
