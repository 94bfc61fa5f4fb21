"""Runs PTX on the CPU, more strictly than a GPU does. It knows nothing of our operations."""
