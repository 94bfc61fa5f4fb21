"""Tiles of FMAs in one thread."""
