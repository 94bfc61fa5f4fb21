"""Provides a gather whose gradient has the same bits on every run.

XLA's own gradient is a scatter, which on a GPU adds the rows of a repeated index in any order.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_MAX_COMPARISONS = 2**28  # We guess that up to here one fused pass beats a sort and a scan.


@jax.custom_jvp
def take(table: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns `table[indices]`, for indices that are in range."""
    return table.at[indices].get(mode="clip", wrap_negative_indices=False)


@take.defjvp
def _take_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Computes the tangent as a gather whose transpose sums in a fixed order."""
    (table, indices), (change, _) = primals, tangents
    result = take(table, indices)
    if not jnp.issubdtype(table.dtype, jnp.floating):
        return result, jnp.zeros(result.shape, jax.dtypes.float0)
    is_small = table.size * indices.size <= _MAX_COMPARISONS
    pick = jax.checkpoint(_by_comparing, prevent_cse=False) if is_small else _by_sorting
    wide = change.astype("float64" if table.dtype == "float64" else "float32")
    return result, pick(wide, indices.ravel()).reshape(result.shape).astype(table.dtype)


def _by_comparing(table: jax.Array, indices: jax.Array) -> jax.Array:
    is_chosen = indices[:, None] == lax.iota(indices.dtype, len(table))[None]
    return jnp.where(_along_rows(is_chosen, table[None]), table[None], 0).sum(1)


def _by_sorting(table: jax.Array, indices: jax.Array) -> jax.Array:
    """Gathers by sorting the indices, reading each distinct row once, and copying it by a scan."""
    places = lax.iota(indices.dtype, len(indices))
    ranked, order = lax.sort_key_val(indices, places)
    is_first = (places == 0) | (ranked != jnp.roll(ranked, 1))
    nowhere = len(table) + places
    rows = table.at[jnp.where(is_first, ranked, nowhere)].get(
        mode="fill", fill_value=0, unique_indices=True
    )

    def hand_down(before: Any, after: Any) -> tuple[jax.Array, jax.Array]:
        return before[0] | after[0], jnp.where(after[0], after[1], before[1])

    _, rows = lax.associative_scan(hand_down, (_along_rows(is_first, rows), rows))
    return jnp.zeros_like(rows).at[order].add(rows, unique_indices=True)


def _along_rows(x: jax.Array, like: jax.Array) -> jax.Array:
    return lax.expand_dims(x, range(x.ndim, like.ndim))
