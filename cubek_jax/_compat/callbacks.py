"""Lowers a call back into Python, from a whole module or from a shard's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir


class CallbackRelay:
    """Lets what `custom_partitioning` lowers call back into Python.

    That lowering is a module of its own, made during the compile, and the executable keeps only
    the outer module's callbacks. So the outer one gets this, which passes calls on by a number.
    """

    def __init__(self, module: Any) -> None:
        self._index, self._callbacks = len(module.host_callbacks), list[Any]()
        module.add_host_callback(self)

    def __call__(self, number: Any, *arrays: Any) -> Any:
        return self._callbacks[int(number)](number, *arrays)

    @contextlib.contextmanager
    def catching(self, ctx: Any) -> Iterator[int]:
        """The one callback that is lowered in here gets this relay's index, and this number."""
        callbacks = ctx.module_context.host_callbacks
        callbacks[:] = [None] * self._index
        yield len(self._callbacks)
        self._callbacks.append(callbacks.pop())
        callbacks.clear()


def call_back(ctx: Any, values: Any, host: Callable[..., Any], relay: CallbackRelay | None) -> Any:
    """Lowers `host(*values)`, which gives a list of the primitive's results."""
    with relay.catching(ctx) if relay else contextlib.nullcontext(0) as number:
        call = functools.partial(
            jax.pure_callback, lambda _, *arrays: host(*arrays), [*ctx.avals_out], np.int32(number)
        )
        return mlir.lower_fun(call)(ctx, *values)
