"""Refuses an unsupported JAX before any other import can fail with a less helpful error."""

import jax

if not (0, 11, 2) <= jax.__version_info__ < (0, 13):
    raise ImportError(
        f"cubek_jax supports JAX 0.11.2 and 0.12, and this is {jax.__version__}. "
        'Run `pip install "jax>=0.11.2,<0.13"`, with "jax[cuda13]" on a GPU machine.'
    )

# Before 0.12 the interpreter only prints a race, and lacks instructions that we use.
HAS_INTERPRETER = jax.__version_info__ >= (0, 12)
