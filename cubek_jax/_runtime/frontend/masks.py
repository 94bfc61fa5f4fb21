"""What the public functions do to a mask, which may be an array or an object."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cubek_jax._expr import masks
from cubek_jax._expr.program import Program
from cubek_jax._runtime.frontend.arguments import as_array
from cubek_jax.masks import Mask


def resolve_mask(
    function: str,
    name: str,
    mask: ArrayLike | Mask | None,
    x: jax.Array,
    *,
    not_boolean: type[Exception] = TypeError,
) -> tuple[Program | None, list[jax.Array]]:
    """A program that hides, or a list of one array that keeps, or neither."""
    if mask is None:
        return None, []
    if isinstance(mask, Mask):
        if x.ndim < 2:
            raise ValueError(
                f"{name}={mask!r} needs rows and columns, but x has shape {x.shape}; "
                "add an axis, or pass a boolean array"
            )
        resolved = masks.resolve(mask, *x.shape[-2:])
        return (resolved, []) if isinstance(resolved, Program) else (None, [resolved])
    return None, [as_keep(function, name, mask, not_boolean)]


def as_keep(function: str, name: str, mask: object, not_boolean: type[Exception]) -> jax.Array:
    if isinstance(mask, type) and issubclass(mask, Mask):
        raise TypeError(
            f"{name} is the class {mask.__name__}; pass an instance, {mask.__name__}(...)"
        )
    if callable(mask):
        raise TypeError(f"{name} is a function; make it the should_mask of a ck.masks.Mask")
    keep = as_array(function, name, mask)
    if keep.dtype != jnp.bool_:
        raise not_boolean(
            f"{name} must be boolean, got {keep.dtype}; pass `mask != 0` for a mask of ones and "
            "zeros, or `mask == 0` for an additive one"
        )
    return keep


def masked_shape(name: str, x: jax.Array, keep: Sequence[jax.Array]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(x.shape, *(array.shape for array in keep))
    except ValueError:
        raise ValueError(
            f"{name} of shape {keep[0].shape} does not broadcast against x of shape {x.shape}"
        ) from None
