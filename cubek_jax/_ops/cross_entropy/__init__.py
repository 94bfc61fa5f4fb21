"""This package implements `linear_cross_entropy`."""
