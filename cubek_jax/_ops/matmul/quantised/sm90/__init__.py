"""Quantised weights on Hopper."""
