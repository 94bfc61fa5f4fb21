"""The choice between the kernel, the interpreter and plain XLA; and the tuning in force."""

import contextlib
import os
from collections.abc import Iterator

import jax

from cubek_jax._plan.placement import Placement
from cubek_jax._plan.tuning import Table

_NAMES = ("auto", "kernel", "interpret", "xla")
_VARIABLE = "CUBEK_JAX_IMPLEMENTATION"


def _checked(source: str, name: object) -> object:
    if name not in _NAMES:
        raise ValueError(f"{source} must be one of {', '.join(map(repr, _NAMES))}, got {name!r}")
    return name


_choice = jax.make_user_context(_checked(_VARIABLE, os.environ.get(_VARIABLE) or "auto"))
_tuning = jax.make_user_context(Table())


def implementation(name: str) -> contextlib.AbstractContextManager[None]:
    """Sets where the calls traced inside a `with` block run.

    The choice is part of `jit`'s cache key, and a gradient keeps that of its forward pass. The
    default comes from the variable `CUBEK_JAX_IMPLEMENTATION`, read at import.

    Args:
        name: `"auto"` runs the kernel on a Hopper GPU, and plain XLA elsewhere or where there is no
            kernel. `"kernel"` runs the kernel. `"interpret"` runs it in JAX's CPU interpreter, with
            race detection; it needs JAX 0.12. Those two raise `KernelUnavailableError` in place of
            falling back. `"xla"` runs the plain JAX definition. An empty input always uses XLA.
    """
    return _choice(_checked("implementation", name))


def tuned(table: Table) -> contextlib.AbstractContextManager[None]:
    return _tuning(table)


def current() -> Placement:
    return Placement(_choice.value, _tuning.value)


@contextlib.contextmanager
def restored(placement: Placement) -> Iterator[None]:
    """Puts what `current` gave in force again, for tracing that happens later or elsewhere."""
    with implementation(placement.implementation), tuned(placement.tuning):
        yield
