"""A visit is one group's rows in one tile. XLA lists them here, for a `VisitScheduler` to read."""

import jax
import jax.numpy as jnp


def listed(starts: jax.Array, stops: jax.Array, rows: int, height: int, count: int) -> jax.Array:
    """Lists `count` visits as (tile, group, start, stop). Those left over have no rows.

    The rows before and after the groups are visited too, as group -1, so that they get zeros.
    """
    bounds = jnp.concatenate(
        [jnp.zeros(1, jnp.int32), starts[:1], stops, jnp.full(1, rows, jnp.int32)]
    )
    starts, stops = bounds[:-1], bounds[1:]
    first_tiles = starts // height
    visits = jnp.where(stops > starts, (stops - 1) // height + 1 - first_tiles, 0)
    ends, numbers = jnp.cumsum(visits, dtype=jnp.int32), jnp.arange(count, dtype=jnp.int32)
    spans = jnp.searchsorted(ends, numbers, side="right", method="compare_all")
    is_used, has_group = spans < len(starts), (spans > 0) & (spans < len(starts) - 1)
    tiles, start, stop = (
        jnp.where(is_used, x.at[spans].get(mode="clip"), 0)
        for x in (first_tiles + visits - ends, starts, stops)
    )
    return jnp.stack([tiles + numbers, jnp.where(has_group, spans - 1, -1), start, stop])
