"""Implements attention on wgmma, following FlashAttention-3."""
