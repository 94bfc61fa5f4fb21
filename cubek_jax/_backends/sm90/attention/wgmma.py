"""Issues attention's matmuls as wgmma instructions."""

import itertools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._backends.sm90 import tma
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._ops.attention.fused.consumer import Pairs, Parts, added_in_strips, orders


def issue(acc: Ref, left: Parts, right: Parts, *, is_transposed: bool = False) -> None:
    """Starts `acc += left @ right`, smallest products first. Nothing waits for them."""
    for first, second in orders(len(left), len(right), is_transposed=is_transposed):
        plgpu.wgmma(acc, left[first], right[second])


def product(shape: tuple[int, int], pairs: Pairs) -> jax.Array:
    def multiply(acc: Ref) -> jax.Array:
        for left, right in pairs:
            issue(acc, left, right)
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))


def accumulate(
    totals: Mapping[str, jax.Array], factors: Mapping[str, Pairs], release: Callable[[], None]
) -> dict[str, jax.Array]:
    """Adds each total's products to it. `release` must wait for the wgmmas."""
    if all(len(left) > 2 for left, _ in itertools.chain(*factors.values())):
        added = {name: _added_in_strips(totals[name], pairs) for name, pairs in factors.items()}
        release()
        return added

    def add(accs: Mapping[str, Ref]) -> None:
        for name, pairs in factors.items():
            for left, right in pairs:
                issue(accs[name], left, right)
        release()

    return pl.run_state(add)({name: plgpu.ACC.init(x) for name, x in totals.items()})


def _added_in_strips(total: jax.Array, pairs: Pairs) -> jax.Array:
    def narrowed(number: int, width: int) -> jax.Array:
        own = [(a, [tma.operand_part(x, 1, number, width, False) for x in b]) for a, b in pairs]
        return product((len(total), width), own)

    return added_in_strips(total, narrowed)
