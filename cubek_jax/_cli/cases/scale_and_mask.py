"""The masked scale's cases in `check` and `bench`."""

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
    case_name,
    label,
)


def _masked_scale(
    shape: tuple[int, ...], dtype: str, mask: Any, *, needs_gpu: bool = False
) -> CheckCase:
    """`mask` is an array's shape, or a `Window`."""
    inputs = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct((), dtype)
    objects = [mask] if isinstance(mask, ck.masks.Window) else []
    arrays = [] if objects else [jax.ShapeDtypeStruct(mask, bool)]

    def ours(x: jax.Array, scale: jax.Array, *keep: jax.Array) -> jax.Array:
        return ck.scale_and_mask(x, scale, *objects, *keep)

    def reference(x: jax.Array, scale: jax.Array, keep: jax.Array | None = None) -> jax.Array:
        if keep is None:
            keep = jnp.triu(jnp.tril(jnp.ones(shape[-2:], bool), mask.right), -mask.left)
        return jnp.where(keep, x * scale, -jnp.inf)

    name = case_name("scale_and_mask", inputs[0], *arrays, note=str(mask) if objects else "")
    return CheckCase(name, ours, reference, (*inputs, *arrays), needs_gpu)


def checks() -> Iterator[CheckCase]:
    window = ck.masks.Window(17, 2)
    yield _masked_scale((3, 72, 128), BF16, window)
    yield _masked_scale((8, 37, 37), F16, window)
    yield _masked_scale((3, 1025), F32, (3, 1025))
    yield _masked_scale((2, 3, 10, 40), BF16, (2, 1, 1, 40))
    yield _masked_scale((50, 24), F32, (50, 1))
    yield _masked_scale((1,), F32, (1,))
    yield _masked_scale((48, 1024, 1024), BF16, window, needs_gpu=True)
    yield _masked_scale((8, 12, 197, 197), F32, (8, 1, 1, 197), needs_gpu=True)


def _causal_in_xla(x: jax.Array) -> jax.Array:
    return _masked_in_xla(x, jnp.tri(x.shape[-1], dtype=bool))


def _masked_in_xla(x: jax.Array, keep: jax.Array) -> jax.Array:
    return jnp.where(keep, x * 0.125, -jnp.inf)


def benchmarks() -> Iterator[BenchCase]:
    scores = array(8, 12, 1024, 1024)
    for x in scores, array(8, 12, 1024, 1024, dtype="float32"), array(256, 12, 197, 197):
        yield BenchCase(
            f"scale_and_mask {label(x)}, causal",
            (x,),
            {
                OURS: [lambda x: ck.scale_and_mask(x, 0.125, ck.masks.Causal())],
                XLA: [_causal_in_xla],
            },
        )
    yield BenchCase(
        f"scale_and_mask {label(scores)}, padding",
        (scores, array(8, 1, 1, 1024, dtype="bool")),
        {OURS: [lambda x, keep: ck.scale_and_mask(x, 0.125, keep)], XLA: [_masked_in_xla]},
    )
