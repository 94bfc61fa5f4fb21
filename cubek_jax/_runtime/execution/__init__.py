"""Runs a planned kernel on a GPU, in the emulator or in JAX's interpreter."""
