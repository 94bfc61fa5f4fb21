"""This package implements `softmax` and `log_softmax`."""
