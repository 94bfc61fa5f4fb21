"""Implements attention on `mma.sync`, following FlashAttention-2."""
