"""Fused attention on `mma.sync`, in the manner of FlashAttention-2."""
