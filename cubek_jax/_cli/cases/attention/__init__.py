"""Attention's cases in `check` and `bench`."""

import functools
import importlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import cubek_jax as ck
from cubek_jax._cli.cases.attention.features import FeatureCase, tangent_of
from cubek_jax._cli.cases.attention.shapes import AttentionShape
from cubek_jax._cli.cases.case import (
    CUDNN,
    MOSAIC,
    OURS,
    PLAIN,
    STEP_SUFFIX,
    TOKAMAX,
    TWO_KERNELS,
    XLA,
    Adapter,
    BenchCase,
    CheckCase,
    Function,
    has_mosaic_peer,
    with_gradients,
)
from cubek_jax._compat.peers import hopper_attention_peer
from cubek_jax._core import Inherited
from cubek_jax._ops.attention.blueprint import AttentionHints

CHECKED = (
    AttentionShape(1, 200, 2, 64, is_causal=True),
    AttentionShape(2, 130, 2, 80, key_heads=1, dtype="float16", has_bias=True),
    AttentionShape(1, 264, 1, 256, window=(70, 9), soft_cap=5.0),
    AttentionShape(1, 384, 1, 128, is_causal=True, documents=3),
    AttentionShape(2, 1, 4, 128, keys=1000, key_heads=2),
    AttentionShape(1, 72, 1, 64, is_causal=True, offset=8),
    AttentionShape(1, 40, 1, 32, dtype="float16", has_bias=True, offset=100, sharpness=30),
    AttentionShape(70, 16, 2, 16),  # More tiles than SMs, so that blocks persist.
)
# Too large for the interpreter. Their pipelines wrap many times.
CHECKED_ON_A_GPU = (
    AttentionShape(2, 2048, 8, 128, key_heads=2, is_causal=True, documents=3),
    AttentionShape(4, 2048, 4, 256, dtype="float16"),
    AttentionShape(8, 1000, 8, 64, has_bias=True),
    AttentionShape(3, 4, 32, 96, keys=16384, key_heads=8),
    AttentionShape(2, 2048, 8, 128, is_causal=True, offset=100),
    AttentionShape(3, 2000, 16, 64),
    AttentionShape(2, 4096, 8, 128, key_heads=2, is_causal=True),
    AttentionShape(2, 2048, 16, 128, window=(500, 0)),
)
TIMED = (
    AttentionShape(32, 512, 16, 128, is_causal=True),
    AttentionShape(4, 4096, 32, 64),
    AttentionShape(4, 4096, 16, 128),
    AttentionShape(4, 4096, 16, 128, is_causal=True),
    AttentionShape(1, 16384, 16, 128, is_causal=True),
    AttentionShape(4, 4096, 8, 256),
    AttentionShape(384, 384, 4, 64, has_bias=True),
    AttentionShape(2, 8192, 16, 128, window=(1023, 0)),
    AttentionShape(2, 8192, 16, 128, is_causal=True, documents=8),
    AttentionShape(1, 1, 32, 128, keys=131072, key_heads=8),
    AttentionShape(32, 1, 32, 128, keys=8192, key_heads=8),
)

_SMALL, _CACHE = (
    AttentionShape(1, 264, 2, 64, is_causal=True),
    AttentionShape(2, 1, 4, 128, keys=640, key_heads=2),
)
FEATURES_CHECKED = (
    FeatureCase("table bias", _SMALL),
    FeatureCase("sinks", _SMALL),
    FeatureCase("dropout", _SMALL),
    FeatureCase("quarter mask", AttentionShape(1, 1024, 1, 32)),
    FeatureCase("pages", _CACHE),
    FeatureCase("fp8 pages", _CACHE),
)
FEATURES_CHECKED_ON_A_GPU = (
    FeatureCase("table bias", AttentionShape(2, 2000, 8, 128)),
    FeatureCase("quarter mask", AttentionShape(2, 4096, 8, 128)),
    FeatureCase("fp8 pages", AttentionShape(8, 200, 32, 128, keys=4096, key_heads=8)),
)
_LONG, _SERVED = AttentionShape(4, 4096, 16, 128), TIMED[-1]
FEATURES_TIMED = (
    FeatureCase("ALiBi", _LONG),
    FeatureCase("table bias", _LONG),
    FeatureCase("sinks", _LONG),
    FeatureCase("dropout", _LONG),
    FeatureCase("quarter mask", _LONG),
    FeatureCase("pages", _SERVED),
    FeatureCase("fp8 pages", _SERVED),
)
_IN_F32 = AttentionShape(4, 4096, 8, 64, dtype="float32", is_causal=True)
_CHECKED_ON_MMA = CHECKED[0], CHECKED[4], *CHECKED_ON_A_GPU[:5]
_TIMED_ON_MMA = TIMED[1], TIMED[3], TIMED[-1]


def _on_mma(shapes: Iterable[AttentionShape]) -> Iterator[AttentionShape]:
    return (replace(x, on_mma=True) for x in shapes)


def checks() -> Iterator[CheckCase]:
    for x in *CHECKED, *CHECKED_ON_A_GPU, *_on_mma(_CHECKED_ON_MMA):
        needs_gpu = replace(x, on_mma=False) not in CHECKED
        case = CheckCase(x.name, x.ours, x.reference, x.inputs, needs_gpu, rounds_on_the_way=True)
        case = replace(case, needs_hopper=x.on_mma)
        is_usual = not x.offset and x.sharpness == 1
        yield case if is_usual else replace(case, adjusted=x.adjusted, one_rounding_more=True)
    hinted = (replace(x, shape=replace(x.shape, on_mma=True)) for x in FEATURES_CHECKED_ON_A_GPU)
    for each in *FEATURES_CHECKED, *FEATURES_CHECKED_ON_A_GPU, *hinted:
        needs = each not in FEATURES_CHECKED, each.shape.on_mma
        case = CheckCase(each.name, each.ours, each.reference, each.inputs, *needs)
        yield replace(
            case, has_gradients=not each.is_paged, rounds_on_the_way=True, one_rounding_more=True
        )
    pair = tangent_of(_SMALL.ours), tangent_of(_SMALL.reference)
    case = CheckCase(f"{_SMALL.name}, jvp", *pair, _SMALL.inputs * 2)
    yield replace(case, has_gradients=False, rounds_on_the_way=True)
    x = replace(_SMALL, dtype="float32")
    yield CheckCase(x.name, x.ours, x.reference, x.inputs, tolerance=2**-12)
    highest = functools.partial(ck.dot_product_attention, is_causal=True, precision="highest")
    yield CheckCase(f"{x.name}, highest", highest, x.reference, x.inputs)


def _mosaic_adapter(dim: int, *, has_gradients: bool) -> Adapter:
    """JAX's kernel takes only f16 and has no scale, so it gets queries that are already scaled."""
    scale, at = dim**-0.5, int(has_gradients)  # A cotangent comes before the queries.

    def inputs(*arrays: jax.Array) -> list[jax.Array]:
        halves = [x.astype(jnp.float16) for x in arrays]
        return [*halves[:at], halves[at] * scale, *halves[at + 1 :]]

    def with_dq_scaled(results: Any) -> Any:
        out, (dq, *others) = results
        return out, (dq * scale, *others)

    return Adapter(inputs, with_dq_scaled if has_gradients else lambda out: out)


def two_backward_kernels(function: Function) -> Function:
    """Keeps dQ in a kernel of its own, as only gradients with the default strategy are joined."""
    return functools.partial(function, strategy=Inherited(AttentionHints()))


def benchmarks() -> Iterator[BenchCase]:
    yield from of_shapes(TIMED)
    yield from (replace(x, needs_hopper=True) for x in of_shapes(_on_mma(_TIMED_ON_MMA)))
    for case in FEATURES_TIMED:
        yield from of_feature(case)
    x = _IN_F32
    step = {OURS: x.ours, XLA: x.through_jax(XLA)}
    steps = {name: [functools.partial(with_gradients, f)] for name, f in step.items()}
    yield BenchCase(f"{x.name}, step", (x.inputs[0], *x.inputs), steps, x.flops * 7 // 2)
    tangents = {OURS: [tangent_of(_LONG.ours)], XLA: [tangent_of(_LONG.through_jax(XLA))]}
    yield BenchCase(f"{_LONG.name}, jvp", _LONG.inputs * 2, tangents, _LONG.flops * 3)


def of_feature(case: FeatureCase) -> Iterator[BenchCase]:
    """cuDNN and tokamax are called with `jax.nn`'s arguments, which lack sinks and dropout."""
    functions: dict[str, Function] = {OURS: case.ours, XLA: case.through_xla}
    if case.feature not in ("sinks", "dropout"):
        functions[CUDNN] = case.through_cudnn
        if importlib.util.find_spec("tokamax"):
            functions[TOKAMAX] = case.through_tokamax
    if not case.is_paged:
        functions[PLAIN] = case.plain
    forward = {name: [f] for name, f in functions.items()}
    if case.is_paged:
        yield BenchCase(case.name, case.inputs, forward, nbytes=case.filled_bytes)
        return
    unlike = (PLAIN, XLA) if case.feature == "dropout" else (PLAIN,)  # XLA drops other weights.
    yield BenchCase(case.name, case.inputs, forward, case.flops, unlike=unlike)
    step = {name: [functools.partial(with_gradients, f)] for name, f in functions.items()}
    inputs = case.inputs[0], *case.inputs
    yield BenchCase(case.name + STEP_SUFFIX, inputs, step, case.flops * 7 // 2, unlike=unlike)


def of_shapes(shapes: Iterable[AttentionShape]) -> Iterator[BenchCase]:
    for shape in shapes:
        forward = {OURS: [shape.ours], **{name: [shape.through_jax(name)] for name in (XLA, CUDNN)}}
        if importlib.util.find_spec("tokamax"):
            forward[TOKAMAX] = [shape.through_tokamax]
        if shape.keys:
            yield BenchCase(shape.name, shape.inputs, forward, nbytes=shape.filled_bytes)
            continue
        step = {name: [functools.partial(with_gradients, f)] for name, (f,) in forward.items()}
        is_plain = not (shape.window or shape.documents or shape.has_bias or shape.on_mma)
        if shape.dim <= 128 and is_plain:
            step[TWO_KERNELS] = [
                functools.partial(with_gradients, two_backward_kernels(shape.ours))
            ]
        if has_mosaic_peer() and is_plain:
            peer = functools.partial(
                hopper_attention_peer,
                is_causal=shape.is_causal,
                block_keys=128 if shape.dim <= 128 else 64,
            )
            forward[MOSAIC] = [peer]
            if not shape.is_causal and shape.dim <= 128:  # Its backward pass takes no others.
                step[MOSAIC] = [functools.partial(with_gradients, peer)]
        adapters = {MOSAIC: _mosaic_adapter(shape.dim, has_gradients=False)}
        yield BenchCase(shape.name, shape.inputs, forward, shape.flops, adapters=adapters)
        name, inputs = shape.name + STEP_SUFFIX, (shape.inputs[0], *shape.inputs)
        adapters = {MOSAIC: _mosaic_adapter(shape.dim, has_gradients=True)}
        yield BenchCase(name, inputs, step, shape.flops * 7 // 2, adapters=adapters)
