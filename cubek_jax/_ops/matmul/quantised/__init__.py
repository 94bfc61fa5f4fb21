"""This package implements `linear` with a quantised weight and its `weight_scale`."""
