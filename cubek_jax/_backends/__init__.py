"""Holds a backend for each instruction that multiplies tiles. `_ops/backends.py` lists them."""
