"""This package implements `ragged_dot`, the grouped matmul of a mixture of experts."""
