"""The `cubek-jax` command."""
