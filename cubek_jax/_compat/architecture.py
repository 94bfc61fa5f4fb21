"""Tells Mosaic which GPU a kernel is for. It would ask the default device, or assume a Hopper."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from jax.experimental.mosaic.gpu import utils

_version: contextvars.ContextVar[Any] = contextvars.ContextVar("architecture", default=None)
_inferred = utils._infer_arch
utils._infer_arch = lambda: _version.get() or _inferred()


@contextlib.contextmanager
def building_for(version: tuple[int, ...]) -> Iterator[None]:
    """For the kernels that are traced and lowered in here."""
    token = _version.set(version)
    try:
        yield
    finally:
        _version.reset(token)


def version() -> tuple[int, ...]:
    """The compute capability that the kernel being traced is for."""
    return utils._infer_arch()
