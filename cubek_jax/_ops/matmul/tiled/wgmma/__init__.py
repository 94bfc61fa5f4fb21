"""Tiles on the tensor cores."""
