"""Does work of unknown size in rounds of fixed size, so that memory is bounded."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._compat.sharding import vary_alike
from cubek_jax._core import Signature, round_up
from cubek_jax._ops.mixture_of_experts.recomputed import Function, recomputed, run_pruned
from cubek_jax._runtime.execution.executors import emit
from cubek_jax._runtime.frontend.arguments import accumulator_dtype

_SLACK, _DEVIATIONS, _GRANULE = 0.25, 4, 8


def capacity(choices: int, devices: int) -> int:
    """Returns how many of `choices` a round takes for one of `devices`.

    That is an even share, and a quarter more. A small share varies more by chance, so it gets four
    standard deviations.
    """
    mean = choices / devices
    room = mean + max(_SLACK * mean, _DEVIATIONS * math.sqrt(mean))
    return min(round_up(math.ceil(room), _GRANULE), choices)


def summed(term: Callable[..., jax.Array], count: jax.Array | None, *arguments: Any) -> jax.Array:
    """Sums `term(round, *arguments)` over `count` rounds, or over one if `count` is None.

    A round past `count` must give zeros. The first round is ordinary code, which keeps what its
    backward pass needs. The others keep nothing.
    """
    first = term(0, *arguments)
    if count is None:
        return first
    arrays, tree = jax.tree.flatten(arguments)

    def function(number: jax.Array, count: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        return [term(number, *jax.tree.unflatten(tree, arrays))]

    unnamed = Signature(("",) * (1 + len(arrays)), "")
    return first + recomputed(_LaterRounds(), function, unnamed, count, *arrays)[0]


@dataclass(frozen=True)
class _LaterRounds:
    """Sums in f32 over the rounds after the first. The first array is the count of rounds."""

    def whole(self, function: Function, *arrays: jax.Array) -> list[jax.Array]:
        count = arrays[0].max()  # Under `vmap`, each example has its own.
        one, _ = vary_alike(jnp.int32(1), count)
        types = jax.eval_shape(function, one, *arrays)

        def zeros(dtype_of: Callable[[Any], Any]) -> list[jax.Array]:
            return [vary_alike(jnp.zeros(x.shape, dtype_of(x.dtype)), count)[0] for x in types]

        def add(number: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            terms = run_pruned(function, number, *arrays)
            return [x + y.astype(x.dtype) for x, y in zip(totals, terms, strict=True)]

        def loop() -> list[jax.Array]:
            totals = lax.fori_loop(one, count, add, zeros(accumulator_dtype))
            return [x.astype(like.dtype) for x, like in zip(totals, types, strict=True)]

        # Most calls have one round, and should not fill and round the f32 sums.
        return lax.cond(count > 1, loop, lambda: zeros(jnp.dtype))

    def lower(self, ctx: Any, values: Any, function: Function, signature: Signature) -> Any:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return emit(ctx, values, functools.partial(self.whole, function))
