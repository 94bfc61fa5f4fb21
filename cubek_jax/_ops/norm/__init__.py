"""`rms_norm` and `layer_norm`."""
