"""Finds attention in a function that was written with matmuls and a softmax."""
