"""Finds a head and the softmax cross-entropy of its logits, and replaces both with one call."""
