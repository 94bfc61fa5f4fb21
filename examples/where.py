"""Where the examples run their kernels."""

import jax

import cubek_jax as ck


def kernel_implementation() -> str:
    """The kernels themselves on a GPU from Ampere on; else their PTX, if it can be compiled."""
    gpu = jax.devices()[0]
    if "NVIDIA" in gpu.device_kind and float(gpu.compute_capability) >= 8:
        return "kernel"
    try:
        return ck.testing.emulate(lambda: "emulate")
    except ck.testing.CompilerUnavailableError:
        return "interpret"
