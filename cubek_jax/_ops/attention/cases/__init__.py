"""Attention's cases in `check` and `bench`."""

import functools
import importlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from cubek_jax._compat.peers import hopper_attention_peer
from cubek_jax._ops.attention.cases.shapes import AttentionShape
from cubek_jax._ops.cases import (
    CUDNN,
    MOSAIC,
    OURS,
    STEP_SUFFIX,
    TOKAMAX,
    TWO_KERNELS,
    XLA,
    BenchCase,
    CheckCase,
    Function,
    has_mosaic_peer,
    with_gradients,
)
from cubek_jax._runtime import implementation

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


def checks() -> Iterator[CheckCase]:
    for x in *CHECKED, *CHECKED_ON_A_GPU:
        needs_gpu = x not in CHECKED
        case = CheckCase(x.name, x.ours, x.reference, x.inputs, needs_gpu, rounds_on_the_way=True)
        is_usual = not x.offset and x.sharpness == 1
        yield case if is_usual else replace(case, adjusted=x.adjusted, roundings=x.roundings)


def _on_bits_as_f16(function: Function, *inputs: jax.Array) -> Any:
    """For a peer that takes only f16. Reading the same bits that way costs nothing."""
    return function(*(jax.lax.bitcast_convert_type(x, jnp.float16) for x in inputs))


def two_backward_kernels(function: Function) -> Function:
    """Its gradient keeps dQ apart, where the selector would take the kernel of five matmuls."""

    def apart(*inputs: jax.Array) -> Any:
        with implementation.restored(replace(implementation.current(), joins_gradients=False)):
            return function(*inputs)

    return apart


def benchmarks() -> Iterator[BenchCase]:
    for shape in TIMED:
        forward = {OURS: [shape.ours], **{name: [shape.through_jax(name)] for name in (XLA, CUDNN)}}
        if importlib.util.find_spec("tokamax"):
            forward[TOKAMAX] = [shape.through_tokamax]
        if shape.keys:
            yield BenchCase(shape.name, shape.inputs, forward, nbytes=shape.filled_bytes)
            continue
        step = {name: [functools.partial(with_gradients, f)] for name, (f,) in forward.items()}
        if shape.dim <= 128 and not (shape.window or shape.documents or shape.has_bias):
            step[TWO_KERNELS] = [
                functools.partial(with_gradients, two_backward_kernels(shape.ours))
            ]
        if has_mosaic_peer() and not (shape.window or shape.documents or shape.has_bias):
            peer = functools.partial(
                hopper_attention_peer,
                is_causal=shape.is_causal,
                block_keys=128 if shape.dim <= 128 else 64,
            )
            forward[MOSAIC] = [functools.partial(_on_bits_as_f16, peer)]
            if not shape.is_causal and shape.dim <= 128:  # Its backward pass takes no others.
                peer = functools.partial(with_gradients, peer)
                step[MOSAIC] = [functools.partial(_on_bits_as_f16, peer)]
        yield BenchCase(shape.name, shape.inputs, forward, shape.flops)
        inputs = shape.inputs[0], *shape.inputs
        yield BenchCase(shape.name + STEP_SUFFIX, inputs, step, shape.flops * 7 // 2)
