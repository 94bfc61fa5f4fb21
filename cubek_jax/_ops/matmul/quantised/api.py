"""Checks a quantised weight and its scale, and binds their product with x."""

import math
from typing import Any

import jax

from cubek_jax._compat.tracing import resolve_precision
from cubek_jax._core import Signature, letters
from cubek_jax._ops.matmul.quantised.primitive import quantised_p
from cubek_jax._ops.matmul.quantised.problem import BITS, GROUPS
from cubek_jax._runtime.define import call
from cubek_jax._runtime.frontend.arguments import as_floats, spec_of, unreduced_in
from cubek_jax._runtime.placement import constraints


def checked_scale(x: jax.Array, weight: jax.Array, scale: Any) -> jax.Array:
    _, scale = as_floats("linear", x=x, weight_scale=scale)
    if weight.dtype.name not in BITS or weight.ndim != 2:
        raise TypeError(
            f"linear: with a weight_scale, weight must be [in, out] and one of {', '.join(BITS)}, "
            f"got {weight.dtype} of shape {weight.shape}"
        )
    rows, columns = weight.shape
    if x.shape[-1:] != (rows,):
        raise ValueError(
            f"linear: weight must be [in, out], where x of shape {x.shape} is [..., in], "
            f"got shape {weight.shape}"
        )
    if scale.ndim > 2 or scale.shape[-1:] not in ((), (columns,)):
        raise ValueError(
            f"linear: weight_scale must be a scalar, or have shape ({columns},) or "
            f"(groups, {columns}), got {scale.shape}"
        )
    if scale.ndim == 2 and (not len(scale) or rows % len(scale)):
        raise ValueError(
            f"linear: weight_scale has {len(scale)} groups, which must divide the {rows} rows of "
            "weight"
        )
    return scale


def multiply(
    x: jax.Array,
    weight: jax.Array,
    scale: jax.Array,
    result: Any,
    dtype: Any,
    precision: Any,
    strategy: Any,
) -> jax.Array:
    """Computes in `dtype` the product that plain JAX would give as `result`."""
    rows, summed = letters(x.ndim - 1, avoid=GROUPS + "kn"), "k"
    if scale.ndim == 2:
        split, summed = (len(scale), len(weight) // len(scale)), GROUPS + "k"
        x, weight = _in_groups(x, x.ndim - 1, split), _in_groups(weight, 0, split)
    return call(
        quantised_p,
        x,
        weight,
        scale,
        signature=Signature(
            (rows + summed, summed + "n", ("", "n", GROUPS + "n")[scale.ndim]), rows + "n"
        ),
        out_dtype=dtype,
        exchanged=result.dtype,
        strategy=strategy,
        precision=resolve_precision(precision),
        result_spec=spec_of(result),
        unreduced=unreduced_in(result),
    )


def _in_groups(x: jax.Array, axis: int, split: tuple[int, int]) -> jax.Array:
    """Reshapes `axis` into groups. It is gathered first if its shards are not whole groups."""
    sharding, spec = jax.typeof(x).sharding, spec_of(jax.typeof(x))
    for _, axes in constraints("k", spec[axis:]):
        if split[0] % math.prod(sharding.mesh.shape[name] for name in axes):
            whole = jax.P(*spec[:axis], None, *spec[axis + 1 :])
            x = jax.sharding.reshard(x, sharding.update(spec=whole))
    return x.reshape(*x.shape[:axis], *split, *x.shape[axis + 1 :])
