"""Holds the code that attention's kernels share, whichever instruction multiplies their tiles."""
