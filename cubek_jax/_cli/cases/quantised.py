"""The cases of quantised weights in `check` and `bench`."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import cubek_jax as ck
from cubek_jax._cli.cases.case import (
    BF16,
    F16,
    F32,
    MMA_HINT,
    OURS,
    XLA,
    BenchCase,
    CheckCase,
    array,
    on_mma,
)
from cubek_jax._ops.matmul.quantised.problem import BITS

_GROUP = 128
_FORMATS = ("int4", BF16), ("int8", BF16), ("float8_e4m3fn", F16)


def _ours(x: jax.Array, weight: jax.Array, scale: jax.Array, strategy: Any = None) -> jax.Array:
    return ck.linear(x, weight, weight_scale=scale, strategy=strategy)


def _plain(x: jax.Array, weight: jax.Array, scale: jax.Array) -> jax.Array:
    grouped = weight.astype(jnp.promote_types(x.dtype, F32)).reshape(-1, _GROUP, weight.shape[1])
    return x @ (grouped * scale[..., None, :]).reshape(weight.shape).astype(x.dtype)


def _case(stored: str, dtype: str, *sizes: int) -> tuple[str, tuple[jax.ShapeDtypeStruct, ...]]:
    """Only int4 has a scale for each group."""
    tokens, depth, columns = sizes
    scale = array(*[depth // _GROUP] * (stored == "int4"), columns, dtype=dtype)
    inputs = array(tokens, depth, dtype=dtype), array(depth, columns, dtype=stored), scale
    return f"quantised {stored.replace('float', 'f')} {'x'.join(map(str, sizes))}", inputs


def checks() -> Iterator[CheckCase]:
    for sizes in (5, 256, 264), (40, 4096, 14336):
        for formats in _FORMATS:
            name, inputs = _case(*formats, *sizes)
            case = CheckCase(name, _ours, _plain, inputs, sizes[0] > 5, has_gradients=False)
            yield case
            if case.needs_gpu:
                yield on_mma(replace(case, ours=functools.partial(_ours, strategy=MMA_HINT)))


def benchmarks() -> Iterator[BenchCase]:
    for formats, tokens in *((x, 8) for x in _FORMATS), (_FORMATS[0], 64):
        name, (x, weight, scale) = _case(*formats, tokens, 4096, 14336)
        nbytes = weight.size * BITS[formats[0]] // 8
        yield BenchCase(name, (x, weight, scale), {OURS: [_ours], XLA: [_plain]}, nbytes=nbytes)
