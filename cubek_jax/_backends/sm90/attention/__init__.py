"""Attention on wgmma, after FlashAttention-3."""
