"""The reductions' cases in `check` and `bench`."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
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


def namesake(op: str) -> Callable[..., jax.Array]:
    """The plain JAX function that one of ours is held against."""
    if op == "max_abs":
        return _max_abs
    return getattr(jax.nn if op in ("logsumexp", "softmax", "log_softmax") else jnp, op)


def _max_abs(x: jax.Array, axis: Any = None, **options: Any) -> jax.Array:
    return jnp.max(jnp.abs(x), axis, initial=0, **options)


def _reduction(
    op: str,
    shape: tuple[int, ...],
    dtype: str,
    axis: Any,
    routine: Any = None,
    *,
    needs_gpu: bool = False,
) -> CheckCase:
    x, strategy = jax.ShapeDtypeStruct(shape, dtype), ck.Inferred(ck.ReduceHints(routine=routine))
    return CheckCase(
        case_name(op, x, note=f"axis={axis} {routine or ''}"),
        functools.partial(getattr(ck, op), axis=axis, strategy=strategy),
        functools.partial(namesake(op), axis=axis),
        (x,),
        needs_gpu,
        has_gradients=dtype != "int32" and not op.startswith("arg"),
    )


def checks() -> Iterator[CheckCase]:
    for routine in "unit", "plane", "cube":
        yield _reduction("sum", (10, 1000), BF16, 1, routine)
        yield _reduction("max", (2, 150, 72), F32, 1, routine)
        yield _reduction("argmax", (9, 1043), BF16, 1, routine)
        yield _reduction("logsumexp", (90, 40), F32, 0, routine)
        for op in "argmin", "logsumexp", "max_abs":
            yield _reduction(op, (515, 4095), BF16, 1, routine, needs_gpu=True)
    for op in "max", "argmin":
        yield _reduction(op, (3, 5003), "int32", 1, "cube")
    x = jax.ShapeDtypeStruct((24, 40), F32)
    yield CheckCase(
        case_name("logsumexp", x, note="of huge logits over a temperature"),
        lambda x: ck.logsumexp(x / 0.7, 1),
        lambda x: jax.nn.logsumexp(x / 0.7, 1),
        (x,),
        adjusted=lambda x: [x * 1e10],
    )
    yield _reduction("prod", (260, 7), F32, 1)
    yield _reduction("min", (3, 50, 9), F16, 1)
    yield _reduction("argmax", (1, 151936), F32, 1, needs_gpu=True)
    yield _reduction("prod", (2**18, 24), F32, 1, needs_gpu=True)
    yield _reduction("mean", (3, 5003), F16, 1)
    yield _reduction("mean", (6, 5, 28), F32, (0, 2))
    yield _reduction("sum", (1,), F32, None)
    yield _reduction("max", (130, 7), BF16, 1)
    yield _reduction("sum", (40, 1024), F32, None)
    yield _reduction("sum", (8192, 4096), F32, None, needs_gpu=True)
    yield _reduction("mean", (8192, 4104), BF16, 0, needs_gpu=True)
    yield _reduction("max", (512, 50257), BF16, 1, needs_gpu=True)
    yield _reduction("sum", (70_000 * 16, 64), BF16, 1, needs_gpu=True)


def timed(op: str, x: jax.ShapeDtypeStruct, axis: int | None) -> BenchCase:
    ours, xla = (functools.partial(f, axis=axis) for f in (getattr(ck, op), namesake(op)))
    return BenchCase(f"{op} {label(x)}, axis={axis}", (x,), {OURS: [ours], XLA: [xla]})


def rows_of(length: int, dtype: str) -> jax.ShapeDtypeStruct:
    return array(2**27 // length, length, dtype=dtype)


def benchmarks() -> Iterator[BenchCase]:
    for dtype in "bfloat16", "float32":
        for length in 64, 1024, 16384, 262144:
            yield timed("sum", rows_of(length, dtype), 1)
        yield timed("sum", array(32768, 4096, dtype=dtype), 0)
    yield timed("sum", array(32768, 4096, dtype="float32"), None)
    yield timed("mean", array(131072, 768), 1)
    yield timed("max", array(4096, 50257), 1)
    yield timed("max_abs", array(32768, 4096), 1)
    yield timed("min", array(2**24, 7, dtype="float32"), 1)
    yield timed("argmax", array(1, 151936, dtype="float32"), 1)
    yield timed("argmax", array(32768, 4096), 0)
    yield timed("logsumexp", array(4096, 50257), 1)
    for axis in 1, 2:
        picked = timed("sum", array(32, 512, 4095, dtype="float32"), axis)
        yield picked
        for entry in ck.reduce_strategies():
            ours = functools.partial(ck.sum, axis=axis, strategy=entry.strategy)
            contenders: dict[str, Any] = {**picked.contenders, OURS: [ours]}
            yield replace(picked, name=f"{picked.name}, {entry.id}", contenders=contenders)
