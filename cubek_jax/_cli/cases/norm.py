"""The norms' cases in `check` and `bench`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import cubek_jax as ck
from cubek_jax._cli.cases.case import (
    BF16,
    F16,
    F32,
    OURS,
    XLA,
    BenchCase,
    CheckCase,
    array,
    label,
    with_gradients,
)


def rms_norm(x: jax.Array, scale: Any, bias: Any = 0) -> jax.Array:
    wide = x.astype(jnp.promote_types(x.dtype, F32))
    return (
        wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6) * scale + bias
    ).astype(x.dtype)


def layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    wide = x.astype(jnp.promote_types(x.dtype, F32))
    return rms_norm(wide - wide.mean(-1, keepdims=True), scale, bias).astype(x.dtype)


def _inputs(plain: Any, rows: int, length: int, dtype: str) -> tuple[jax.ShapeDtypeStruct, ...]:
    return array(rows, length, dtype=dtype), *[array(length, dtype=dtype)] * (
        1 + (plain is layer_norm)
    )


def checks() -> Iterator[CheckCase]:
    for plain, rows, length, dtype in [
        (layer_norm, 75, 576, BF16),
        (rms_norm, 3, 17001, F32),
        (rms_norm, 8200, 4096, BF16),
        (layer_norm, 4100, 8192, F16),
    ]:
        name, inputs = plain.__name__, _inputs(plain, rows, length, dtype)
        yield CheckCase(f"{name} {label(inputs[0])}", getattr(ck, name), plain, inputs, rows > 100)


def benchmarks() -> Iterator[BenchCase]:
    for plain, length in (rms_norm, 4096), (rms_norm, 8192), (layer_norm, 768):
        inputs = _inputs(plain, 2**27 // length, length, BF16)
        name, pair = (
            f"{plain.__name__} {label(inputs[0])}",
            {OURS: getattr(ck, plain.__name__), XLA: plain},
        )
        yield BenchCase(name, inputs, {who: [f] for who, f in pair.items()})
        steps = {who: [functools.partial(_gradients, f)] for who, f in pair.items()}
        yield BenchCase(f"{name}, its gradients alone", (inputs[0], *inputs), steps)


def _gradients(*arguments: Any) -> Any:
    return with_gradients(*arguments)[1]
