"""This package implements `gated_linear`."""
