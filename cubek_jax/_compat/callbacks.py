"""Lowers a callback into Python, in a whole program or in one shard of it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir


class CallbackRelay:
    """A relay lets a shard that `custom_partitioning` lowers call back into Python.

    The shard is a separate module, made during the compile, and the executable keeps only the outer
    module's callbacks. So the relay is one of those, and it forwards each call by its number.
    """

    def __init__(self, module: Any) -> None:
        self._index, self._callbacks = len(module.host_callbacks), list[Any]()
        module.add_host_callback(self)

    def __call__(self, number: Any, *arrays: Any) -> Any:
        return self._callbacks[int(number)](number, *arrays)

    @contextlib.contextmanager
    def catching(self, ctx: Any) -> Iterator[int]:
        """Routes the callback that this block lowers through the relay, and yields its number."""
        callbacks = ctx.module_context.host_callbacks
        callbacks[:] = [None] * self._index
        yield len(self._callbacks)
        self._callbacks.append(callbacks.pop())
        callbacks.clear()


def call_back(ctx: Any, values: Any, host: Callable[..., Any], relay: CallbackRelay | None) -> Any:
    """Lowers a call of `host(*values)`, which returns a list of the primitive's results."""
    with relay.catching(ctx) if relay else contextlib.nullcontext(0) as number:
        call = functools.partial(
            jax.pure_callback, lambda _, *arrays: host(*arrays), [*ctx.avals_out], np.int32(number)
        )
        return mlir.lower_fun(call)(ctx, *values)
