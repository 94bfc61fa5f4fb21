"""Masked scale."""
