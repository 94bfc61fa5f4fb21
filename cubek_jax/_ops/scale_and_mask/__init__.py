"""This package implements `scale_and_mask`."""
