"""This package is the `cubek-jax` command."""
