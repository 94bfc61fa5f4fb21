"""What attention's kernels share, whichever instruction multiplies their tiles."""
