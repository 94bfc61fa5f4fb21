"""Compiling for a GPU that is not there, and what the compiler must not be asked to do."""
