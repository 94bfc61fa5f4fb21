"""Where the examples run their kernels."""

import jax

import cubek_jax as ck


def kernel_implementation() -> str:
    """The kernels themselves on a Hopper GPU; else their PTX, if it can be compiled."""
    if getattr(jax.devices()[0], "compute_capability", None) == "9.0":
        return "kernel"
    try:
        return ck.testing.emulate(lambda: "emulate")
    except ck.testing.CompilerUnavailableError:
        return "interpret"
