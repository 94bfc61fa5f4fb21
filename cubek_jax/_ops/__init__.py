"""Each operation has a folder here, and the folders use the same file names."""
