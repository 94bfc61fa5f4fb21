"""The gated linear unit's cases in `check` and `bench`."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import cubek_jax as ck
from cubek_jax._cli.cases.case import (
    MMA_HINT,
    OURS,
    STEP_SUFFIX,
    XLA,
    BenchCase,
    CheckCase,
    Function,
    array,
    on_mma,
    with_gradients,
)


def gated_linear(x: jax.Array, gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(x @ gate) * (x @ up)


def _mlp(gated: Function, matmul: Function, x: jax.Array, *weights: jax.Array) -> jax.Array:
    return matmul(gated(x, *weights[:2]), weights[2])


_OURS = functools.partial(_mlp, ck.gated_linear, ck.matmul)
_PLAIN = functools.partial(_mlp, gated_linear, jnp.matmul)


def _inputs(tokens: int, width: int, hidden: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    return array(tokens, width), *[array(width, hidden)] * 2, array(hidden, width)


def _scaled(x: Any, *weights: Any) -> list[Any]:
    """Unit weights would saturate the gate, and tensor cores run faster on the zeros it gives."""
    return [x, *((w / len(w) ** 0.5).astype(w.dtype) for w in weights)]


def checks() -> Iterator[CheckCase]:
    for sizes in (136, 64, 200), (4100, 1024, 4096):
        name = f"gated_linear bf16 {'x'.join(map(str, sizes))}, then a matmul"
        options: dict[str, Any] = {"rounds_on_the_way": True, "adjusted": _scaled}
        yield (case := CheckCase(name, _OURS, _PLAIN, _inputs(*sizes), sizes[0] > 200, **options))
    gated, matmul = (functools.partial(f, strategy=MMA_HINT) for f in (ck.gated_linear, ck.matmul))
    yield on_mma(replace(case, ours=functools.partial(_mlp, gated, matmul)))


def benchmarks() -> Iterator[BenchCase]:
    contenders: dict[str, list[Function]] = {OURS: [ck.gated_linear], XLA: [gated_linear]}
    width, hidden = 4096, 14336
    name, flops = f"x{width}x{hidden}", 2 * 8192 * width * hidden
    yield BenchCase(
        f"gated_linear bf16 32{name}", _inputs(32, width, hidden)[:3], contenders, adjusted=_scaled
    )
    inputs, name = _inputs(8192, width, hidden), f"gated_linear bf16 8192{name}"
    yield BenchCase(name, inputs[:3], contenders, 2 * flops, adjusted=_scaled)
    steps = {
        who: [functools.partial(with_gradients, f)] for who, f in ((OURS, _OURS), (XLA, _PLAIN))
    }
    yield BenchCase(
        f"{name}, then a matmul{STEP_SUFFIX}",
        (inputs[0], *inputs),
        steps,
        9 * flops,
        adjusted=lambda cotangent, *others: [cotangent, *_scaled(*others)],
    )
