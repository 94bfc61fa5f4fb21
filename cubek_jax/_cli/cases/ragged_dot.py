"""The grouped matmul's cases in `check` and `bench`."""

import functools
import importlib
from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import cubek_jax as ck
from cubek_jax._cli.cases.case import (
    MMA_HINT,
    MOSAIC,
    OURS,
    STEP_SUFFIX,
    XLA,
    BenchCase,
    CheckCase,
    Function,
    array,
    has_mosaic_peer,
    on_mma,
    with_gradients,
)


def _sizes(rows: int, groups: int) -> np.ndarray:
    return np.random.default_rng(0).multinomial(rows, np.full(groups, 1 / groups)).astype(np.int32)


def _with_sizes(function: Function, sizes: np.ndarray, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    return function(lhs, rhs, jnp.asarray(sizes))


def _group_by_group(sizes: np.ndarray, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    *groups, rest = jnp.split(lhs, sizes.cumsum())
    return jnp.concatenate([*map(jnp.matmul, groups, rhs), jnp.zeros((len(rest), rhs.shape[2]))])


def checks() -> Iterator[CheckCase]:
    for rows, depth, columns, groups in (200, 72, 136, 3), (8200, 1024, 2048, 8):
        sizes = np.insert(_sizes(rows - 9, groups - 1), 1, 0)
        yield (
            case := CheckCase(
                f"ragged_dot bf16 {rows}x{depth}x{columns}, {groups} groups",
                functools.partial(_with_sizes, ck.ragged_dot, sizes),
                functools.partial(_group_by_group, sizes),
                (array(rows, depth), array(groups, depth, columns)),
                needs_gpu=rows > 200,
            )
        )
    hinted = functools.partial(ck.ragged_dot, strategy=MMA_HINT)
    yield on_mma(replace(case, ours=functools.partial(_with_sizes, hinted, sizes)))


def _jaxs_kernel(block_n: int, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
    module = importlib.import_module("jax.experimental.pallas.ops.gpu.ragged_dot_mgpu")
    blocks = {"block_m": 128, "block_n": block_n, "block_k": 64, "grid_block_n": 8}
    return module.ragged_dot(lhs, rhs, group_sizes=sizes, max_concurrent_steps=4, **blocks)


def benchmarks() -> Iterator[BenchCase]:
    for rows, depth, columns, groups in (16384, 4096, 14336, 8), (32768, 2048, 768, 128):
        name = f"ragged_dot bf16 {rows}x{depth}x{columns}, {groups} groups"
        inputs, flops = (
            (array(rows, depth), array(groups, depth, columns)),
            2 * rows * depth * columns,
        )
        functions: dict[str, list[Function]] = {OURS: [ck.ragged_dot], XLA: [lax.ragged_dot]}
        if has_mosaic_peer():
            functions[MOSAIC] = [functools.partial(_jaxs_kernel, n) for n in (64, 128)]
        forward = {
            who: [functools.partial(_with_sizes, f, _sizes(rows, groups)) for f in each]
            for who, each in functions.items()
        }
        yield BenchCase(name, inputs, forward, flops)
        steps = {who: [functools.partial(with_gradients, forward[who][0])] for who in (OURS, XLA)}
        yield BenchCase(name + STEP_SUFFIX, (array(rows, columns), *inputs), steps, 3 * flops)
