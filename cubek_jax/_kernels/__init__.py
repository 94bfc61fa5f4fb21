"""The parts that kernels are built from."""
