"""Softmax's cases in `check` and `bench`."""

import functools
from collections.abc import Iterator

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
    case_name,
    label,
    with_gradients,
)
from cubek_jax._cli.cases.reduce import namesake, rows_of, timed


def _softmax(
    op: str,
    shape: tuple[int, ...],
    dtype: str,
    axis: int,
    *,
    causal: bool = False,
    needs_gpu: bool = False,
) -> CheckCase:
    x = jax.ShapeDtypeStruct(shape, dtype)

    def ours(x: jax.Array) -> jax.Array:
        return getattr(ck, op)(x, axis, ck.masks.Causal() if causal else None, scale=0.75)

    def reference(x: jax.Array) -> jax.Array:
        return namesake(op)(x * 0.75, axis, jnp.tri(shape[-1], dtype=bool) if causal else None)

    return CheckCase(
        case_name(op, x, note=f"axis={axis} {'causal' * causal}"), ours, reference, (x,), needs_gpu
    )


def checks() -> Iterator[CheckCase]:
    yield _softmax("softmax", (3, 37, 37), BF16, 2, causal=True)
    yield _softmax("log_softmax", (3, 2051), F32, 1)
    yield _softmax("softmax", (2, 70, 24), F16, 1)
    yield _softmax("log_softmax", (1, 20000), BF16, 1)
    for op, shape, dtype, axis in [
        ("softmax", (1030, 16384), F32, 1),
        ("log_softmax", (1100, 50257), BF16, 1),
        ("softmax", (1, 151936), F32, 1),
        ("log_softmax", (4100, 1032), BF16, 0),
    ]:
        yield _softmax(op, shape, dtype, axis, needs_gpu=True)
    yield _softmax("softmax", (4, 2048, 2048), BF16, 2, causal=True, needs_gpu=True)


def benchmarks() -> Iterator[BenchCase]:
    for dtype in "bfloat16", "float32":
        for length in 64, 1024, 16384, 65536, 262144:
            yield timed("softmax", rows_of(length, dtype), 1)
    yield timed("softmax", array(32, 512, 4095, dtype="float32"), 2)
    yield timed("softmax", array(32768, 4096), 0)
    yield timed("softmax", array(1, 151936, dtype="float32"), 1)
    for op, x in ("softmax", rows_of(4096, "bfloat16")), ("log_softmax", array(4096, 50257)):
        ours, xla = (functools.partial(with_gradients, f) for f in (getattr(ck, op), namesake(op)))
        yield BenchCase(f"{op} {label(x)}, with its gradient", (x, x), {OURS: [ours], XLA: [xla]})
