"""Attention's matmuls, whose factors are each one 16-bit matrix or the bf16 parts of an f32 one.

A product of parts is the sum of the partial products that matter: three of the four for two parts,
and six of the nine for three.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.sm90 import tma
from cubek_jax._ops.attention.problem import AttentionProblem

type Parts = Sequence[Ref]  # In shared memory or in registers, the largest first.
type Pairs = Sequence[tuple[Parts, Parts]]  # The factors of products that are to be summed.

_STRIP = 64


def split(x: jax.Array, problem: AttentionProblem) -> list[jax.Array]:
    parts = [x.astype(problem.mma_dtype)]
    for _ in range(problem.parts - 1):
        # Without the barrier the compiler rounds them one by one, and not in pairs.
        parts[-1] = lax.optimization_barrier(parts[-1])
        x -= parts[-1].astype(jnp.float32)
        parts.append(x.astype(problem.mma_dtype))
    return parts


def transposed(parts: Parts) -> Parts:
    return [x.transpose((1, 0)) for x in parts]


def count(parts: int) -> int:
    """The wgmmas of one `issue`."""
    return parts * (parts + 1) // 2


def issue(acc: Ref, left: Parts, right: Parts) -> None:
    """`acc += left @ right`, smallest products first. Nothing waits for them."""
    for order in reversed(range(len(left))):
        for number in range(order + 1):
            plgpu.wgmma(acc, left[number], right[order - number])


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
