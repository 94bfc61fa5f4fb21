"""Timing blueprints on a GPU, and keeping the winners."""
