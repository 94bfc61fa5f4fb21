"""Fused attention on Hopper."""
