"""This package holds the grouped matmuls whose rows are the tokens that chose each expert."""
