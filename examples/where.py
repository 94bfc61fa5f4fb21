"""Where the examples run their kernels."""

import jax


def kernel_implementation() -> str:
    """The kernels themselves on a Hopper GPU, and the interpreter anywhere else."""
    is_hopper = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    return "kernel" if is_hopper else "interpret"
