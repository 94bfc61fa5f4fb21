"""Compiles kernels with no GPU present, and guards against the compiler's known faults."""
