"""This package holds every use of JAX's private modules. docs/jax_internals.md lists them.

A private name is looked up when it is first needed, so a JAX release that moves one breaks only
the feature that uses it, and never `import cubek_jax`.
"""

import pkgutil
from typing import Any

import jax


def private(path: str) -> Any:
    """Returns one of JAX's private objects, given as `"module"` or `"module:name"`."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"cubek_jax needs {path.replace(':', '.')} here, which JAX {jax.__version__} does not "
            "have. Upgrade cubek_jax, or go back to the JAX release that it last worked with."
        ) from error
