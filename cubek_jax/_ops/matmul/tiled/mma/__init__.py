"""Tiles of `mma.sync`, whose worker is a warp."""
