"""Attention's matmuls, as wgmmas."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._backends.sm90 import tma
from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._ops.attention.fused.consumer import Pairs, Parts, orders

_STRIP = 64


def issue(acc: Ref, left: Parts, right: Parts, *, is_transposed: bool = False) -> None:
    """`acc += left @ right`, smallest products first. Nothing waits for them."""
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
    """Adds to each total its products. `release` waits for the wgmmas.

    Tensor cores truncate as they add, which over a long row would cost what a third part gains.
    So with three parts each step is summed from zero, a strip at a time, and added in registers.
    """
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
    width, strips = math.gcd(total.shape[1], _STRIP), []
    for number, strip in enumerate(tile_ops.cut(total, 1, width)):
        own = functools.partial(
            tma.operand_part, axis=1, number=number, size=width, transposed=False
        )
        narrowed = [(a, list(map(own, b))) for a, b in pairs]
        strips.append(strip + product((len(strip), width), narrowed))
    return lax.concatenate(strips, 1)
