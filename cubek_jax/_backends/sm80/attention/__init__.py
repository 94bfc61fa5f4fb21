"""Attention on `mma.sync`, after FlashAttention-2."""
