"""One folder for each operation, with the same file names in each."""
