"""Cross-entropy's cases in `check` and `bench`."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cubek_jax as ck
from cubek_jax._cli.cases.case import (
    CHUNKED,
    F32,
    MMA_HINT,
    OURS,
    STEP_SUFFIX,
    XLA,
    BenchCase,
    CheckCase,
    Function,
    array,
    on_mma,
)


def linear_cross_entropy(x: jax.Array, weight: jax.Array, labels: Any) -> jax.Array:
    logits = jnp.matmul(x, weight, preferred_element_type=jnp.promote_types(x.dtype, F32))
    chosen = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return jax.nn.logsumexp(logits, -1) - chosen


def with_labels(function: Function, x: jax.Array, embedding: jax.Array) -> jax.Array:
    return function(x, embedding.T, np.arange(len(x), dtype=np.int32) * 7919 % len(embedding))


def _by_xla(*arguments: Any) -> jax.Array:
    """Our plain definition, which takes the vocabulary in chunks."""
    with ck.implementation("xla"):
        return ck.linear_cross_entropy(*arguments)


def _by_tokens(x: jax.Array, weight: jax.Array, labels: Any) -> jax.Array:
    """The usual way: eight chunks of tokens, each computed again in the backward pass."""
    chunk = jax.checkpoint(lambda pair: linear_cross_entropy(pair[0], weight, pair[1]))
    return jax.lax.map(chunk, (x.reshape(8, -1, x.shape[-1]), labels.reshape(8, -1))).ravel()


def _scaled(x: Any, embedding: Any) -> list[Any]:
    """Unit weights would make nearly every probability zero, and tensor cores run faster then."""
    return [x, (embedding / x.shape[1] ** 0.5).astype(x.dtype)]


def checks() -> Iterator[CheckCase]:
    for tokens, features, vocabulary in (72, 64, 4200), (2050, 768, 50257):
        yield (
            case := CheckCase(
                f"linear_cross_entropy bf16 {tokens}x{features}x{vocabulary}",
                functools.partial(with_labels, ck.linear_cross_entropy),
                functools.partial(with_labels, linear_cross_entropy),
                (array(tokens, features), array(vocabulary, features)),
                needs_gpu=tokens > 100,
                tolerance=2**-5,  # The logits' gradient is rounded on the way.
                adjusted=_scaled,
            )
        )
    hinted = functools.partial(ck.linear_cross_entropy, strategy=MMA_HINT)
    yield on_mma(replace(case, ours=functools.partial(with_labels, hinted)))


def benchmarks() -> Iterator[BenchCase]:
    def step(function: Function) -> Function:
        return jax.value_and_grad(lambda *xs: with_labels(function, *xs).mean(), (0, 1))

    tokens, features, vocabulary = 8192, 4096, 128256
    functions: dict[str, list[Function]] = {
        OURS: [ck.linear_cross_entropy],
        XLA: [linear_cross_entropy],
        CHUNKED: [_by_xla, _by_tokens],
    }
    yield BenchCase(
        f"linear_cross_entropy bf16 {tokens}x{features}x{vocabulary}{STEP_SUFFIX}",
        (array(tokens, features), array(vocabulary, features)),
        {name: list(map(step, each)) for name, each in functions.items()},
        flops=6 * tokens * features * vocabulary,
        adjusted=_scaled,
    )
