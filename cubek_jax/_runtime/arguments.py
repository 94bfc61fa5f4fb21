"""What the public functions do to their arguments before binding a primitive."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax._compat.tracing import make_weak
from cubek_jax.masks import Mask


def as_array(function: str, name: str, value: Any) -> jax.Array:
    """Like `jnp`, refuses lists, which would be traced element by element."""
    is_scalar = isinstance(value, int | float | complex | np.generic)
    if not (
        is_scalar or isinstance(value, jax.Array | np.ndarray) or hasattr(value, "__jax_array__")
    ):
        raise TypeError(
            f"{function}: {name} must be an array or a scalar, got {type(value).__name__}; "
            "convert it with jnp.asarray"
        )
    return jnp.asarray(value)


def as_scale(function: str, value: Any) -> jax.Array:
    scale = as_array(function, "scale", value)
    if scale.ndim:
        raise ValueError(
            f"scale must be a scalar, got shape {scale.shape}; use jax.vmap for one per example"
        )
    return scale


def result_of(
    namesake: Callable[..., Any], first: jax.Array, arrays: dict[str, Any], **options: Any
) -> Any:
    """The shape and dtype that JAX's own function gives. Bad arguments raise as they do there."""
    for name, value in arrays.items():
        if isinstance(value, Mask):
            raise TypeError(
                f"{name}={value!r}: a mask object does not serve here; pass a boolean array, "
                "or apply the object first with ck.scale_and_mask"
            )
    return jax.eval_shape(lambda: namesake(first, **arrays, **options))


def spec_of(result: Any) -> tuple[Any, ...]:
    """How Explicit axes split each axis of `result`."""
    return tuple(result.sharding.spec.partitions) if result.sharding is not None else ()


def conform(x: jax.Array, result: jax.ShapeDtypeStruct, out_sharding: Any = None) -> jax.Array:
    """Gives `x` the result's shape, dtype and sharding, and its weak type, for later promotions."""
    x = x.astype(result.dtype).reshape(result.shape)
    is_explicit = result.sharding is not None and result.sharding.mesh.explicit_axes
    is_misplaced = is_explicit and jax.typeof(x).sharding.spec != result.sharding.spec
    if is_misplaced or out_sharding is not None:
        x = jax.sharding.reshard(x, result.sharding)
    return make_weak(x) if result.weak_type else x


def drop_broadcast_axes(x: jax.Array, axes: str, shape: Sequence[int]) -> tuple[jax.Array, str]:
    """`x` without the axes that would be stretched to `shape`, and the letters of the rest."""
    axes, shape = axes[len(axes) - x.ndim :], shape[len(shape) - x.ndim :]
    stretched = [i for i, size in enumerate(shape) if x.shape[i] != size]
    return lax.squeeze(x, stretched), "".join(c for i, c in enumerate(axes) if i not in stretched)


def broadcast(x: jax.Array, axes: str, result_axes: str, shape: tuple[int, ...]) -> jax.Array:
    """Repeats `x` along the result's axes that it lacks."""
    x = x.transpose([axes.index(c) for c in result_axes if c in axes])
    return lax.broadcast_in_dim(x, shape, [i for i, c in enumerate(result_axes) if c in axes])


def accumulator_dtype(dtype: Any) -> np.dtype:
    """f32 for the narrower floats, and otherwise `dtype`."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.dtype(jnp.float32 if is_narrow else dtype)


def on_auto_axes(function: Callable[..., Any], *arguments: Any, spec: Any = None) -> Any:
    """For indexing that Explicit axes would refuse. Results are replicated, or split by `spec`."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments)]
    mesh = next((x for x in (*meshes, jax.sharding.get_abstract_mesh()) if x.explicit_axes), None)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        if mesh is None:
            return function(*arguments)
        sharding = jax.NamedSharding(mesh, spec or jax.P())
        wrapped = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)
        return wrapped(*arguments)
