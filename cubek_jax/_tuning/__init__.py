"""This package times blueprints on a GPU, and stores the fastest."""
