"""Gathers and sums rows, by a primitive whose transpose is a gather too.

JAX transposes a gather to a scatter-add, which adds in any order on a GPU.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from cubek_jax._compat.sharding import vary_alike, without_varying_axes
from cubek_jax._runtime.execution.executors import emit
from cubek_jax._runtime.frontend.arguments import accumulator_dtype

_pick_p = Primitive("cubek_pick")


def picked(x: jax.Array, sources: jax.Array, readers: jax.Array) -> jax.Array:
    """Returns `sum_of_rows(x, sources)`. `readers[r]` lists the results that read row r of `x`."""
    return _pick_p.bind(*vary_alike(x, sources, readers))


def sum_of_rows(x: jax.Array, sources: jax.Array) -> jax.Array:
    """Sums `x[sources[i, j]]` over j, in order and in f32. A negative index adds nothing."""
    if x.ndim > 2:
        return jax.vmap(sum_of_rows)(x, sources)
    terms = (
        jnp.where(at[:, None] < 0, 0, jnp.take(x, at, axis=0, mode="clip"))
        for at in jnp.unstack(sources, axis=1)
    )
    wide = (term.astype(accumulator_dtype(x.dtype)) for term in terms)
    return functools.reduce(jnp.add, wide).astype(x.dtype)


def _transpose(cotangent: Any, x: Any, sources: jax.Array, readers: jax.Array) -> list[Any]:
    return [None if type(cotangent) is ad.Zero else picked(cotangent, readers, sources), None, None]


def _batch(axis_data: Any, operands: Any, positions: Any) -> tuple[jax.Array, int | None]:
    if all(at is None for at in positions):
        return picked(*operands), None
    stacked = jax.vmap(lambda *xs: xs, tuple(positions))(*operands)
    return picked(*stacked), 0


def _lower(ctx: Any, *values: Any) -> Any:
    return emit(without_varying_axes(ctx), values, lambda x, sources, _: sum_of_rows(x, sources))


_pick_p.def_impl(functools.partial(xla.apply_primitive, _pick_p))
_pick_p.def_abstract_eval(lambda x, sources, _: x.update(shape=(*sources.shape[:-1], x.shape[-1])))
ad.defjvp(_pick_p, lambda change, x, *links: picked(change, *links), None, None)
ad.primitive_transposes[_pick_p] = _transpose
batching.fancy_primitive_batchers[_pick_p] = _batch
mlir.register_lowering(_pick_p, _lower)
