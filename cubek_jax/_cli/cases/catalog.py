"""Every case of `check` and `bench`: each operation's own, and those that span several."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import cubek_jax as ck
from cubek_jax._arch import Device
from cubek_jax._cli.cases import (
    attention,
    cross_entropy,
    gated_linear,
    matmul,
    norm,
    quantised,
    ragged_dot,
    reduce,
    scale_and_mask,
    softmax,
)
from cubek_jax._cli.cases.case import (
    BF16,
    CUBLAS,
    MOSAIC,
    TWO_KERNELS,
    XLA,
    BenchCase,
    CheckCase,
    array,
)
from cubek_jax._cli.cases.models import language_model, snippets, steps

type Cases = Callable[[int], Sequence[BenchCase]]  # For a count of SMs.

# Left to XLA, our logsumexp's gradient reads its input once more than JAX's, to normalise it.
_MOST_TRAFFIC_IN_XLA = 1.15
_FAMILIES = scale_and_mask, reduce, softmax, attention
_OF_MODELS = norm, cross_entropy, gated_linear, ragged_dot, quantised


def check_cases() -> list[CheckCase]:
    families = matmul, *_FAMILIES, *_OF_MODELS
    return [*(case for each in families for case in each.checks()), *_past_32_bits()]


def bench_cases(sm_count: int) -> list[BenchCase]:
    others = (
        case
        for each in (*_FAMILIES, *_OF_MODELS, snippets, steps, language_model)
        for case in each.benchmarks()
    )
    return [*matmul.benchmarks(sm_count), *others]


def cases_and_ceilings(sm_count: int) -> list[BenchCase]:
    return [*ceilings(), *bench_cases(sm_count)]


def cases_for(cases: Cases, device: Device) -> list[BenchCase]:
    """Those that the GPU runs, each with the contenders that it has."""

    def without_wgmma(case: BenchCase) -> BenchCase:
        kept = {name: x for name, x in case.contenders.items() if name not in (MOSAIC, TWO_KERNELS)}
        most = case.most_traffic and max(case.most_traffic, _MOST_TRAFFIC_IN_XLA)
        return replace(case, contenders=kept, most_traffic=most)

    every = list(cases(device.sm_count))
    return (
        every if device.arch.has_wgmma else [without_wgmma(x) for x in every if not x.needs_hopper]
    )


def case_named(cases: Cases, device: Device, name: str) -> BenchCase:
    """A case cannot be pickled, so a worker is sent its name."""
    return next(case for case in cases_for(cases, device) if case.name == name)


def ceilings() -> tuple[BenchCase, BenchCase]:
    """cuBLAS at its best, and a copy. The copy negates, or XLA would not run a kernel at all."""
    square, flat = array(8192, 8192), array(2**28, dtype="float32")
    return (
        BenchCase("matmul ceiling", (square, square), {XLA: [jnp.matmul]}, 2 * 8192**3, CUBLAS),
        BenchCase("copy ceiling", (flat,), {XLA: [jnp.negative]}),
    )


def _past_32_bits() -> Iterator[CheckCase]:
    """The input is the last rows of an array of zeros, beyond where an int32 offset reaches."""

    def attend(function: Any, x: jax.Array) -> jax.Array:
        heads = x.reshape(len(x), -1, 8, 128)
        return function(jnp.zeros_like(heads), heads, heads, local_window_size=(1, 0))

    pairs: list[tuple[str, Any, Any]] = [
        ("sum", lambda x: ck.sum(x, 1), lambda x: x.sum(1)),
        ("argmax", lambda x: ck.argmax(x, 1), lambda x: x.argmax(1)),
        ("log_softmax", ck.log_softmax, jax.nn.log_softmax),
        ("scale_and_mask", lambda x: ck.scale_and_mask(x, 0.5), lambda x: x / 2),
        ("matmul", lambda x: ck.matmul(x, x[-8:].T), lambda x: x @ x.T),
        (
            "attention",
            functools.partial(attend, ck.dot_product_attention),
            functools.partial(attend, jax.nn.dot_product_attention),
        ),
    ]
    for name, ours, theirs in pairs:
        yield CheckCase(
            f"{name} past 2^31 elements",
            functools.partial(_at_the_end, ours),
            theirs,
            (jax.ShapeDtypeStruct((8, 131072), BF16),),
            needs_gpu=True,
            has_gradients=False,
        )


def _at_the_end(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return function(jnp.pad(x, [(2**31 // x.shape[1], 0), (0, 0)]))[-len(x) :]
