"""Where calls run, the GPU that they are planned for, and the tuning in force."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax

from cubek_jax._arch.device import H100, Device, device_named
from cubek_jax._core.tuning import Table
from cubek_jax._runtime.placement import Emulation, Placement

_NAMES = ("auto", "kernel", "emulate", "interpret", "xla")
_VARIABLE = "CUBEK_JAX_IMPLEMENTATION"


def _checked(source: str, name: Any) -> str:
    if name not in _NAMES:
        raise ValueError(f"{source} must be one of {', '.join(map(repr, _NAMES))}, got {name!r}")
    return name


_choice = jax.make_user_context(_checked(_VARIABLE, os.environ.get(_VARIABLE) or "auto"))
_device = jax.make_user_context(H100)
_emulation = jax.make_user_context(None)
_tuning = jax.make_user_context(Table())


def implementation(
    name: str, *, device: str | None = None
) -> contextlib.AbstractContextManager[None]:
    """Sets where the calls traced inside a `with` block run.

    The choice is part of `jit`'s cache key, and a gradient keeps that of its forward pass. The
    default comes from the variable `CUBEK_JAX_IMPLEMENTATION`, read at import.

    Args:
        name: `"auto"` runs the kernel on a Hopper GPU, and plain XLA elsewhere or where there is no
            kernel. `"kernel"` runs the kernel. `"emulate"` compiles it and runs its PTX on the CPU;
            it needs the `compile` extra. `"interpret"` runs it in JAX's CPU interpreter; it needs
            JAX 0.12. Those three raise `KernelUnavailableError` in place of falling back. `"xla"`
            runs the plain JAX definition. An empty input always uses XLA.
        device: `"h100"` or `"h200"`, the GPU to plan for where the call runs on none. The default
            is that of the enclosing block, else `"h100"`.
    """
    choice = _choice(_checked("implementation", name))
    return choice if device is None else _on(device_named(device), name)


@contextlib.contextmanager
def _on(device: Device, name: str) -> Iterator[None]:
    with _choice(name), _device(device):
        yield


@contextlib.contextmanager
def emulated(device: Device, options: Emulation) -> Iterator[None]:
    """In here, even a block that asks for `"auto"` or `"kernel"` is emulated."""
    with _on(device, "emulate"), _emulation(options):
        yield


def tuned(table: Table) -> contextlib.AbstractContextManager[None]:
    return _tuning(table)


def current() -> Placement:
    name, options = _choice.value, _emulation.value
    name = "emulate" if options and name in ("auto", "kernel") else name
    return Placement(name, _tuning.value, _device.value, options)


@contextlib.contextmanager
def restored(placement: Placement) -> Iterator[None]:
    """Puts what `current` gave in force again, for tracing that happens later or elsewhere."""
    with (
        _on(placement.device, placement.implementation),
        _emulation(placement.emulation),
        tuned(placement.tuning),
    ):
        yield
