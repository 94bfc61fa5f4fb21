"""Checks and converts a public function's mask, which may be an array or a mask object."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from cubek_jax._core import Signature, letters
from cubek_jax._expr import masks
from cubek_jax._expr.program import Program
from cubek_jax._runtime.define import call
from cubek_jax._runtime.frontend.arguments import as_array, drop_broadcast_axes
from cubek_jax.masks import Mask


def resolve_mask(
    function: str, name: str, mask: Any, x: jax.Array, not_boolean: type[Exception]
) -> tuple[Program | None, list[jax.Array], tuple[int, ...]]:
    """Returns the mask as a program or as a list of one array, and the shape of the masked `x`."""
    if mask is None:
        return None, [], x.shape
    if isinstance(mask, Mask):
        if x.ndim < 2:
            raise ValueError(
                f"{name}={mask!r} needs rows and columns, but x has shape {x.shape}; "
                "add an axis, or pass a boolean array"
            )
        if isinstance(keep := masks.resolve(mask, *x.shape[-2:]), Program):
            return keep, [], x.shape
    else:
        keep = as_keep(function, name, mask, not_boolean)
    try:
        return None, [keep], jnp.broadcast_shapes(x.shape, keep.shape)
    except ValueError:
        raise ValueError(
            f"{name} of shape {keep.shape} does not broadcast against x of shape {x.shape}"
        ) from None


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


def call_masked(
    primitive: Primitive, x: jax.Array, scale: jax.Array, *keep: jax.Array, **params: Any
) -> jax.Array:
    """Calls the primitive of a `MaskedProblem`, whose operands broadcast against each other."""
    shape = jnp.broadcast_shapes(x.shape, *(array.shape for array in keep))
    out = letters(len(shape))
    named = (drop_broadcast_axes(array, out, shape) for array in (x, scale, *keep))
    operands, inputs = zip(*named, strict=True)
    params["mask_axes"] = out[-2:] if params["mask"] else ""
    return call(primitive, *operands, signature=Signature(inputs, out), **params)
