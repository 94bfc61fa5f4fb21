"""Does work of unknown size in rounds of fixed size, so that memory is bounded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad

from cubek_jax._core import Signature, round_up
from cubek_jax._ops.mixture_of_experts.calls import pruned
from cubek_jax._ops.mixture_of_experts.recomputed import Function, Sum, recomputed
from cubek_jax._runtime.frontend.arguments import accumulator_dtype

_SLACK, _DEVIATIONS, _GRANULE = 0.25, 4, 8
_LATER_SHARE, _LEAST_LATER = 4, 64  # Later rounds are smaller, so a small excess costs little.


def capacity(choices: int, devices: int) -> int:
    """Returns how many of `choices` the first round takes for one of `devices`.

    That is an even share, and a quarter more. A small share varies more by chance, so it gets four
    standard deviations.
    """
    mean = choices / devices
    room = mean + max(_SLACK * mean, _DEVIATIONS * math.sqrt(mean))
    return min(round_up(math.ceil(room), _GRANULE), choices)


def summed(
    term: Callable[..., jax.Array], room: int, needed: jax.Array | None, *arguments: Any
) -> jax.Array:
    """Sums `term(first, count, *arguments)` over runs of places that cover the `needed` first ones.

    A run past those must give zeros. The first has `room` places, and is all if `needed` is None.
    It is ordinary code, which keeps what its backward pass needs. The others keep nothing.
    """
    usual = term(0, room, *arguments)
    if needed is None:
        return usual
    arrays, tree = jax.tree.flatten(arguments)
    size = max(round_up(room // _LATER_SHARE, _GRANULE), min(room, _LEAST_LATER))

    def function(number: jax.Array, count: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        return [term(room + number * size, size, *jax.tree.unflatten(tree, arrays))]

    unnamed, count = Signature(("",) * (1 + len(arrays)), ""), -((room - needed) // size)
    return usual + recomputed(_Loop(), function, unnamed, count, *arrays)[0]


@dataclass(frozen=True)
class _Loop(Sum):
    """Sums in f32 over the turns of a loop. The first array is their count."""

    def whole(self, function: Function, signature: Signature, *arrays: Any) -> list[jax.Array]:
        count = arrays[0].max()  # Under `vmap`, each example has its own.
        zero = jnp.zeros_like(count)
        turn = pruned(function, zero, *arrays)
        types = turn.out_avals

        def zeros(dtype_of: Callable[[Any], Any]) -> list[jax.Array]:
            return [ad.instantiate_zeros(ad.Zero(x.update(dtype=dtype_of(x.dtype)))) for x in types]

        def add(number: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            terms = core.jaxpr_as_fun(turn)(number, *arrays)
            return [x + y.astype(x.dtype) for x, y in zip(totals, terms, strict=True)]

        def loop() -> list[jax.Array]:
            totals = lax.fori_loop(zero, count, add, zeros(accumulator_dtype))
            return [x.astype(like.dtype) for x, like in zip(totals, types, strict=True)]

        # Most calls have one round, and should not fill and round the f32 sums.
        return lax.cond(count > 0, loop, lambda: zeros(jnp.dtype))
