"""This package implements `rms_norm` and `layer_norm`."""
