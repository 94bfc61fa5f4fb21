"""Resets JAX's settings while a kernel is traced."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def default_settings() -> Iterator[None]:
    """Kernels are written for JAX's defaults, whatever the user's program has set."""
    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield
